"""The reward model that a command is given: a folder, a Hub name, a registered version, or a server's URL."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from prmflow.config.versions import Registered
from prmflow.core.errors import InputError
from prmflow.inference.source import ModelSource
from prmflow.pipeline.workspace import Workspace, params_of
from prmflow.reward.protocol import Backend

if TYPE_CHECKING:
    from prmflow.reward.backends.vllm import VllmBackend
    from prmflow.reward.network import Network


@dataclass(frozen=True)
class ModelChoice:
    workspace: Workspace | None
    model: str | None
    """None means the workspace's champion."""
    layout: str | None = None
    step_tag: str | None = None
    precision: str | None = None
    engine: str = "embedded"

    def __post_init__(self) -> None:
        if self.engine not in ("embedded", "vllm"):
            raise InputError(f"--engine is embedded or vllm, and got {self.engine!r}.")
        if self.engine == "vllm" and self.precision:
            raise InputError("--precision is for the embedded engine. Give vLLM its --dtype in runtime.vllm_command.")
        if self.is_url and (self.layout or self.step_tag or self.precision or self.engine == "vllm"):
            raise InputError("A server has loaded its model already. Give the other options to `prmflow serve` there.")

    @property
    def is_url(self) -> bool:
        return str(self.model).startswith(("http://", "https://"))

    def registered(self) -> Registered | None:
        """The registered model that this names, or None for a folder or a Hub name."""
        if self.model is not None and not self.model.startswith("models:"):
            if not Path(self.model).exists() and ("@" in self.model or self.model in ("champion", "challenger")):
                meant = self.model if "@" in self.model else f"{self._own_name()}@{self.model}"
                raise InputError(f"{self.model} is not a folder. For a registered model, write models:/{meant}.")
            if self.model.isdecimal() and not Path(self.model).exists():
                raise InputError(f"{self.model} is not a folder. Write models:/{self._own_name()}/{self.model}.")
            return None
        return Registered.parse(self.model or f"models:/{self._own_name()}@champion")

    @asynccontextmanager
    async def open_backend(self, stops_at_context: bool = False, incremental: bool = False) -> AsyncIterator[Backend]:
        """`incremental` keeps a KV cache between batches, for solutions that grow."""
        if self.is_url:
            from prmflow.reward.backends.remote import open_remote

            async with open_remote(str(self.model), stops_at_context) as remote:
                yield remote
            return
        with self._folder_or_hub_name() as name:
            async with self.open_checkpoint(name, stops_at_context, incremental) as (backend, _):
                yield backend

    @asynccontextmanager
    async def open_checkpoint(
        self, name: str, stops_at_context: bool = False, incremental: bool = False
    ) -> AsyncIterator[tuple[Backend, "Network | VllmBackend"]]:
        """Yields the backend, and an object that has the model's `layout` and `context`."""
        (source := ModelSource(name, "main", "--model")).check()
        # Imported here, so that a wrong name is reported before torch's slow import.
        from prmflow.inference.hardware import compute
        from prmflow.inference.prepacking import prepack
        from prmflow.reward.backends.local import LocalBackend
        from prmflow.reward.incremental import IncrementalScorer
        from prmflow.reward.loading import load_network

        if self.engine == "vllm":
            from prmflow.reward.backends.vllm import open_vllm

            async with open_vllm(source, params_of(self.workspace).runtime, stops_at_context) as backend:
                yield backend, backend
        else:
            # On the scoring thread, as loading changes torch's default dtype for the whole process.
            network = await compute(lambda: load_network(source, self.layout, self.step_tag, precision=self.precision))
            await compute(lambda: prepack(network.module.base_model))
            network = replace(network, stops_at_context=stops_at_context)
            yield LocalBackend(IncrementalScorer(network) if incremental else network), network

    @contextmanager
    def _folder_or_hub_name(self) -> Iterator[str]:
        if (model := self.registered()) is None:
            yield str(self.model)
            return
        from prmflow.registry.connection import open_registry

        with (
            open_registry(self.workspace, model.name) as registry,
            registry.checkpoint(model.version or registry.resolve(model.alias)) as folder,
        ):
            yield str(folder)

    def _own_name(self) -> str:
        return params_of(self.workspace).registry.name
