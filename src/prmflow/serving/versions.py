"""Loading the model to serve, and reloading it when its registry alias moves."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from prmflow.core.errors import InputError, without_credentials
from prmflow.core.progress import note
from prmflow.registry.choice import ModelChoice
from prmflow.registry.connection import Registry, open_registry
from prmflow.reward.batcher import Batcher
from prmflow.serving.host import BATCH_SIZE, TRIAL, Host, ServedModel

RETRY_AFTER_POLLS = 30
"""A version that failed to load may be gigabytes, so it is not fetched again at every poll."""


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


@asynccontextmanager
async def open_host(choice: ModelChoice, max_tokens: int | None, poll_seconds: float) -> AsyncIterator[Host]:
    """Loads the model. If it is named by an alias, polls the registry for as long as the block lasts."""
    if choice.is_url:
        raise InputError("--model is the URL of another server. Give a folder, a Hub name or models:/NAME@ALIAS.")
    with ExitStack() as stack:
        if (registered := choice.registered()) is None:
            host = Host(await load(choice), max_tokens)
        else:
            registry = stack.enter_context(open_registry(choice.workspace, registered.name))
            host = Host(
                await load(choice, registry, registered.version or registry.resolve(registered.alias)), max_tokens
            )
            if registered.alias:
                following = asyncio.create_task(_follow(host, choice, registry, registered.alias, poll_seconds))
                stack.callback(following.cancel)
        try:
            yield host
        finally:
            await host.model.resources.aclose()


async def _follow(host: Host, choice: ModelChoice, registry: Registry, alias: str, seconds: float) -> None:
    """While the registry or a new version fails, the version that is loaded goes on serving."""
    last_error, bad_version, polls_to_skip = "", None, 0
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
            last_error, bad_version = "", None
        except Exception as error:
            bad_version, polls_to_skip = number, RETRY_AFTER_POLLS
            if not last_error:
                last_error = without_credentials(str(error))[:300]
                note(
                    f"warning: still serving version {host.model.version}, since {alias} cannot be loaded: {last_error}"
                )
