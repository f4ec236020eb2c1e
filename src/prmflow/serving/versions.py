"""Loading what is to be served, and following an alias."""

import asyncio
from contextlib import AsyncExitStack

from prmflow.core.errors import without_credentials
from prmflow.core.progress import note
from prmflow.registry.connection import Registry
from prmflow.serving.backends import OpenBackend
from prmflow.serving.host import TRIAL, Host, Loaded

RETRY_AFTER_POLLS = 30
"""A version that failed to load may be gigabytes, so it is not fetched again at every look."""


async def load(open_backend: OpenBackend, name: str, registry: Registry | None = None, number: str = "") -> Loaded:
    """With no registry, `name` is a folder or a Hub name."""
    async with AsyncExitStack() as resources:
        place = name
        if registry:
            place = str(await asyncio.to_thread(resources.enter_context, registry.checkpoint(number)))
        backend = await resources.enter_async_context(open_backend(place))
        await backend.probabilities(TRIAL)
        return Loaded(name, int(number) if registry else None, backend, resources.pop_all())


async def follow(host: Host, open_backend: OpenBackend, registry: Registry, alias: str, seconds: float) -> None:
    """While the registry or a new version fails, the version that is loaded goes on serving."""
    complaint, bad_version, polls_to_skip = "", None, 0
    while True:
        await asyncio.sleep(seconds)
        number = None
        try:
            number = await asyncio.to_thread(registry.resolve, alias)
            if number == bad_version and (polls_to_skip := polls_to_skip - 1) > 0:
                continue
            if int(number) != host.model.version:
                await host.replace(await load(open_backend, registry.name, registry, number))
                note(f"Serving {registry.name} version {number}")
            complaint, bad_version = "", None
        except Exception as error:
            bad_version, polls_to_skip = number, RETRY_AFTER_POLLS
            if not complaint:
                complaint = without_credentials(str(error))[:300]
                note(
                    f"warning: still serving version {host.model.version}, since {alias} cannot be loaded: {complaint}"
                )
