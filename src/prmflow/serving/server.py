"""Listening on a socket, and serving until stopped."""

import asyncio
import ipaddress
import socket
from dataclasses import dataclass

import uvicorn

from prmflow.clients.endpoint import key_in
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.registry.choice import ModelChoice
from prmflow.serving.app import make_app
from prmflow.serving.versions import open_host

DRAIN_SECONDS = 30


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    key_variable: str | None
    poll_seconds: float
    max_bytes: int
    max_tokens: int


def serve(choice: ModelChoice, options: Options) -> None:
    key = key_in(options.key_variable, "--api-key-variable")
    with _listener(options) as listener:
        if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note(f"warning: anyone who can reach {options.host} can use this model. --api-key-variable asks for a key.")
        asyncio.run(_serve(choice, options, key, listener))


async def _serve(choice: ModelChoice, options: Options, key: str | None, listener: socket.socket) -> None:
    async with open_host(choice, options.max_tokens, options.poll_seconds) as host:
        model = host.model
        app = make_app(host, key, options.max_bytes)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        listener.listen()
        title = f"{model.name} version {model.version}" if model.version else model.name
        note(f"Serving {title} at {url}, with its API at {url}/docs")
        await uvicorn.Server(config).serve([listener])


def _listener(options: Options) -> socket.socket:
    """Bound before the model loads, so that a taken port shows at once. It refuses connections until then."""
    listener = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((options.host, options.port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {options.host}:{options.port} ({error}). Change --host or --port."
        ) from None
    return listener
