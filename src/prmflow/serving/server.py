"""Listening on a socket, and serving until stopped."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import uvicorn

from prmflow.clients.endpoint import key_in
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.domains.loading import get_domain
from prmflow.inference.hardware import keep_freed_memory
from prmflow.pipeline.workspace import params_of
from prmflow.registry.choice import ModelChoice
from prmflow.search.stopping import SELECTIONS
from prmflow.serving.app import make_app
from prmflow.serving.gateway.policy import base_url, open_policy
from prmflow.serving.gateway.sampling import Gateway
from prmflow.serving.gateway.schemas import ChatError
from prmflow.serving.versions import open_host

DRAIN_SECONDS = 30


@dataclass(frozen=True)
class PolicyOptions:
    url: str
    key_variable: str | None
    samples: int
    selection: str

    def __post_init__(self) -> None:
        """Fails before the wait for the model."""
        base_url(self.url)
        key_in(self.key_variable, "--policy-key-variable")
        if self.selection not in SELECTIONS:
            raise InputError(f"--selection is {' or '.join(SELECTIONS)}, and got {self.selection!r}.")

    def is_at(self, address: str, port: int) -> bool:
        """vLLM's default port is the same as ours, and a server that sampled from itself would never answer."""
        hosts = [address, "localhost", "127.0.0.1"] if address in ("127.0.0.1", "0.0.0.0") else [address]
        return urlsplit(self.url).netloc in [f"{host}:{port}" for host in hosts]


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    key_variable: str | None
    poll_seconds: float
    max_bytes: int
    max_tokens: int | None
    policy: PolicyOptions | None = None


def serve(choice: ModelChoice, options: Options) -> None:
    key = key_in(options.key_variable, "--api-key-variable")
    keep_freed_memory()
    with _listener(options) as listener:
        if options.policy and options.policy.is_at(*listener.getsockname()[:2]):
            raise InputError("--policy-url is this server's own address. Give one of the two another port.")
        if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note(f"warning: anyone who can reach {options.host} can use this model. --api-key-variable asks for a key.")
        asyncio.run(_serve(choice, options, key, listener))


async def _serve(choice: ModelChoice, options: Options, key: str | None, listener: socket.socket) -> None:
    async with (
        _open_gateway(choice, options.policy) as gateway,
        open_host(choice, options.max_tokens, options.poll_seconds) as host,
    ):
        model = host.model
        app = make_app(host, key, options.max_bytes, gateway)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        listener.listen()
        title = f"{model.name} version {model.version}" if model.version else model.name
        note(f"Serving {title} at {url}, with its API at {url}/docs")
        await uvicorn.Server(config).serve([listener])


@asynccontextmanager
async def _open_gateway(choice: ModelChoice, options: PolicyOptions | None) -> AsyncIterator[Gateway | None]:
    if options is None:
        yield None
        return
    async with open_policy(options.url, key_in(options.key_variable, "--policy-key-variable")) as policy:
        with suppress(ChatError):  # It has warned. The policy may only be slower to start than this server.
            await policy.models()
        yield Gateway(policy, get_domain(params_of(choice.workspace)), options.samples, options.selection)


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
