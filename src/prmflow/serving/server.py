"""Loading the model to serve, following its registry alias, and serving until stopped."""

import asyncio
import ipaddress
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import uvicorn

from prmflow.config.params import Params
from prmflow.core.errors import InputError, without_credentials
from prmflow.core.progress import note
from prmflow.domains.domain import Domain, domain_of_model, get_domain
from prmflow.model.batcher import Batcher
from prmflow.model.servers.endpoint import key_in
from prmflow.registry.choice import ModelChoice
from prmflow.registry.connection import Registry, open_registry
from prmflow.search.selection import SELECTIONS
from prmflow.serving.gateway import Gateway, base_url, open_upstream
from prmflow.serving.host import BATCH_SIZE, TRIAL, Host, ServedModel
from prmflow.serving.routes import make_app
from prmflow.workspace.folder import params_of

RETRY_AFTER_POLLS = 30
"""A version that failed to load may be gigabytes, so it is not fetched again at every poll."""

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
        self.key()
        if self.selection not in SELECTIONS:
            raise InputError(f"--selection is {' or '.join(SELECTIONS)}, and got {self.selection!r}.")

    def key(self) -> str | None:
        return key_in(self.key_variable, "--policy-key-variable")

    def is_at(self, address: str, port: int) -> bool:
        """vLLM's default port is the same as ours, and a server that sampled from itself would never answer."""
        hosts = [address, "localhost", "127.0.0.1"] if address in ("127.0.0.1", "0.0.0.0") else [address]
        return urlsplit(self.url).netloc in [f"{host}:{port}" for host in hosts]


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    key_variable: str | None
    poll_seconds: float
    max_bytes: int
    max_tokens: int | None
    policy: PolicyOptions | None = None


def serve(choice: ModelChoice, options: ServerOptions) -> None:
    key = key_in(options.key_variable, "--api-key-variable")
    with _listener(options) as listener:
        if options.policy and options.policy.is_at(*listener.getsockname()[:2]):
            raise InputError("--policy-url is this server's own address. Give one of the two another port.")
        if not key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note(f"warning: anyone who can reach {options.host} can use this model. --api-key-variable asks for a key.")
        asyncio.run(_serve(choice, options, key, listener))


async def _serve(choice: ModelChoice, options: ServerOptions, key: str | None, listener: socket.socket) -> None:
    async with AsyncExitStack() as stack:
        policy = options.policy
        upstream = await stack.enter_async_context(open_upstream(policy.url, policy.key())) if policy else None
        host, gateway = await _open_host(choice, options, stack), None
        if policy and upstream:
            domain = _voting_domain(host.model.batcher.scoring.domain, params_of(choice.workspace))
            gateway = Gateway(upstream, domain, policy.samples, policy.selection)
        app = make_app(host, key, options.max_bytes, gateway)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        listener.listen()
        title = f"{host.model.name} version {host.model.version}" if host.model.version else host.model.name
        note(f"Serving {title} at {url}, with its API at {url}/docs")
        await uvicorn.Server(config).serve([listener])


def _voting_domain(name: str | None, params: Params) -> Domain:
    """Says which replies give the same answer. It is the model's own, where that is known and at hand."""
    if domain := domain_of_model(name or params.domain, params):
        return domain
    note(f"warning: answers are compared as {params.domain}. For {name}, serve in a workspace that has that `domain`.")
    return get_domain(params)


def _listener(options: ServerOptions) -> socket.socket:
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


async def _open_host(choice: ModelChoice, options: ServerOptions, stack: AsyncExitStack) -> Host:
    """Loads the model. If it is named by an alias, polls the registry until `stack` is closed."""
    if choice.is_url:
        raise InputError("--model is the URL of another server. Give a folder, a Hub name or models:/NAME@ALIAS.")
    if (named := choice.registered()) is None:
        host = Host(await load(choice), options.max_tokens)
    else:
        registry = stack.enter_context(open_registry(choice.workspace, named.name))
        host = Host(await load(choice, registry, named.version or registry.resolve(named.alias)), options.max_tokens)
        if named.alias:
            following = asyncio.create_task(_follow(host, choice, registry, named.alias, options.poll_seconds))
            stack.callback(following.cancel)
    stack.push_async_callback(lambda: host.model.resources.aclose())  # Of the version that is served by then.
    return host


async def load(choice: ModelChoice, registry: Registry | None = None, number: str = "") -> ServedModel:
    """With no registry, `choice` names a folder or a Hub name."""
    async with AsyncExitStack() as resources:
        name = location = str(choice.model)
        if registry:
            name = registry.name
            location = str(await asyncio.to_thread(resources.enter_context, registry.checkpoint(number)))
        backend: Any = await resources.enter_async_context(replace(choice, model=location).open_backend())
        reader = backend if choice.engine == "vllm" else backend.model
        await backend.probabilities(TRIAL)
        version, batcher = int(number) if registry else None, Batcher(backend, batch_size=BATCH_SIZE)
        return ServedModel(name, version, batcher, reader.layout, reader.context, resources.pop_all())


async def _follow(host: Host, choice: ModelChoice, registry: Registry, alias: str, seconds: float) -> None:
    """While the registry or a new version fails, the version that is loaded goes on serving."""
    has_warned, bad_version, polls_to_skip = False, None, 0
    while True:
        await asyncio.sleep(seconds)
        number = None
        try:
            number = await asyncio.to_thread(registry.resolve, alias)
            if number == bad_version and (polls_to_skip := polls_to_skip - 1) > 0:
                continue
            if int(number) != host.model.version:
                await host.replace(await load(choice, registry, number))
                note(f"Serving {registry.name} version {number}")
            has_warned, bad_version = False, None
        except Exception as error:
            if not has_warned:
                cause = without_credentials(str(error))[:300]
                note(f"warning: still serving version {host.model.version}, since {alias} cannot be loaded: {cause}")
            has_warned, bad_version, polls_to_skip = True, number, RETRY_AFTER_POLLS
