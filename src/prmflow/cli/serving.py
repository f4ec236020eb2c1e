"""`prmflow serve`."""

import asyncio
import ipaddress
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import uvicorn

from prmflow.cli.scoring import ModelChoice
from prmflow.clients.endpoint import key_in
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.pipeline.workspace import Workspace, params_of
from prmflow.registry.connection import open_registry
from prmflow.serving import backends
from prmflow.serving.app import make_app
from prmflow.serving.host import Host
from prmflow.serving.versions import follow, load

DRAIN_SECONDS = 30


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    key_variable: str | None
    engine: str
    poll_seconds: float
    max_bytes: int
    max_tokens: int


def serve(choice: ModelChoice, options: Options) -> None:
    if options.engine not in ("embedded", "vllm"):
        raise InputError(f"--engine is embedded or vllm, and got {options.engine!r}.")
    if options.engine == "vllm" and choice.precision:
        raise InputError("--precision is for the embedded engine. Give vLLM its --dtype in runtime.vllm_command.")
    key = key_in(options.key_variable, "--api-key-variable")
    with _listener(options) as listener:
        if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note(f"warning: anyone who can reach {options.host} can use this model. --api-key-variable asks for a key.")
        asyncio.run(_serve(choice, options, key, listener))


async def _serve(choice: ModelChoice, options: Options, key: str | None, listener: socket.socket) -> None:
    workspace, registered = Workspace.find(), choice.registered()
    open_backend: backends.OpenBackend = partial(backends.embedded, choice.layout, choice.step_tag, choice.precision)
    if options.engine == "vllm":
        open_backend = partial(backends.on_vllm, params_of(workspace).runtime)
    with ExitStack() as stack:
        if registered:
            registry = stack.enter_context(open_registry(workspace, registered.name))
            model = await load(
                open_backend, registry.name, registry, registered.version or registry.resolve(registered.alias)
            )
        else:
            model = await load(open_backend, str(choice.model))
        host = Host(model, options.max_tokens)
        if registered and registered.alias:
            following = asyncio.create_task(
                follow(host, open_backend, registry, registered.alias, options.poll_seconds)
            )
            stack.callback(following.cancel)
        app = make_app(host, key, options.max_bytes)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        listener.listen()
        title = f"{model.name} version {model.version}" if registered else model.name
        note(f"Serving {title} at {url}, with its API at {url}/docs")
        try:
            await uvicorn.Server(config).serve([listener])
        finally:
            await host.model.resources.aclose()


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
