"""The one door to a reward model: from a folder, a Hub name, a registered version or a server's URL, to a scorer."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

from prmflow.config.hub import ModelSource
from prmflow.config.section import Registered
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.model.scores import Backend

# A registered version scores through this module where only its scoring packages are installed.
if TYPE_CHECKING:
    from prmflow.config.params import Params
    from prmflow.model.network import Network
    from prmflow.model.servers.prmflow_backend import RemoteModel
    from prmflow.registry.connection import Registry
    from prmflow.workspace.folder import Workspace


@dataclass(frozen=True)
class ModelChoice:
    """A `RewardModel`'s pickle holds this, and no weights."""

    workspace: "Workspace | None"
    """Whose registry holds the version, unless MLFLOW_TRACKING_URI names one."""
    model: str | None
    """None means the workspace's champion."""
    layout: str | None = None
    step_tag: str | None = None
    precision: str | None = None
    engine: str = "embedded"
    revision: str = "main"
    device: str | None = None
    modified: float | None = None
    """Of a folder. `datasets.map` reuses the results of an equal pickle, which a retrained model must not have."""

    def __post_init__(self) -> None:
        if self.engine not in ("embedded", "vllm"):
            raise InputError(f"--engine is embedded or vllm, and got {self.engine!r}.")
        if self.engine == "vllm" and self.precision:
            raise InputError("--precision is for the embedded engine. Give vLLM its --dtype in runtime.vllm_command.")
        options = (self.layout, self.step_tag, self.precision, self.device, self.revision != "main")
        if self.is_url and (any(options) or self.engine == "vllm"):
            raise InputError("A server has loaded its model already. Give the other options to `prmflow serve` there.")

    def or_pulled(self) -> Self:
        """In a clone, whose own registry is empty, the default is the model that `dvc pull` brought."""
        if self.model is not None or not (self.workspace and (self.workspace.model / "config.json").exists()):
            return self
        with self._registry(self._own_name()) as registry:
            if not registry.is_embedded or registry.model():
                return self
        note("The registry is empty, so this uses outputs/model, the last model trained. The gate may have refused it.")
        return replace(self, model=str(self.workspace.model))

    @property
    def is_url(self) -> bool:
        return str(self.model).startswith(("http://", "https://"))

    def registered(self) -> Registered | None:
        """The registered model that this names, or None for a folder, a Hub name or a URL."""
        if self.is_url:
            return None
        if self.model is not None and not self.model.startswith("models:"):
            if not Path(self.model).exists() and ("@" in self.model or self.model in ("champion", "challenger")):
                meant = self.model if "@" in self.model else f"{self._own_name()}@{self.model}"
                raise InputError(f"{self.model} is not a folder. For a registered model, write models:/{meant}.")
            if self.model.isdecimal() and not Path(self.model).exists():
                raise InputError(f"{self.model} is not a folder. Write models:/{self._own_name()}/{self.model}.")
            return None
        return Registered.parse(self.model or f"models:/{self._own_name()}@champion")

    def pinned(self) -> Self:
        """Names the same model in another process, whatever its current folder, and wherever an alias has moved."""
        if named := self.registered():
            from prmflow.workspace.folder import Workspace

            placed = replace(self, workspace=self.workspace or Workspace.find())
            with placed._registry(named.name) as registry:
                return replace(placed, model=f"models:/{named.name}/{registry.number(named)}")
        if (folder := Path(str(self.model))).is_dir():
            modified = max((file.stat().st_mtime for file in folder.glob("*.json")), default=None)
            return replace(self, model=str(folder.resolve()), modified=modified)
        return self

    def open(self) -> "Network | RemoteModel":
        """The calibrated scorer, for callers that are not coroutines."""
        if self.is_url:
            from prmflow.model.servers.prmflow_backend import RemoteModel

            return RemoteModel(str(self.model))
        with self._source() as source:
            from prmflow.model.checkpoint import load_network

            return load_network(source, self.layout, self.step_tag, precision=self.precision, device=self.device)

    @asynccontextmanager
    async def open_backend(self, incremental: bool = False) -> AsyncIterator[Backend]:
        """The same for coroutines. `incremental` keeps a KV cache between batches, for solutions that grow."""
        if self.is_url:
            from prmflow.model.servers.prmflow_backend import open_remote

            async with open_remote(str(self.model)) as remote:
                yield remote
            return
        with self._source() as source:
            # Imported here, so that a wrong name is reported before torch's slow import.
            from prmflow.hardware.devices import compute, keep_freed_memory
            from prmflow.model.checkpoint import open_layout
            from prmflow.model.local import IncrementalScorer, LocalBackend

            if self.engine == "vllm":
                from prmflow.model.servers.vllm_backend import open_vllm

                layout = open_layout(source, self.layout, self.step_tag)
                async with open_vllm(source, layout, self._params.runtime) as backend:
                    yield backend
            else:
                keep_freed_memory()  # The callers are prmflow's own commands. A user's process is left as it is.
                # On the scoring thread, as loading changes torch's default dtype for the whole process.
                network = cast("Network", await compute(replace(self, model=source.name).open))
                yield LocalBackend(IncrementalScorer(network) if incremental else network)

    @contextmanager
    def _source(self) -> Iterator[ModelSource]:
        if named := self.registered():
            with self._registry(named.name) as registry, registry.checkpoint(registry.number(named)) as folder:
                yield ModelSource(str(folder), "main", "the model")
        else:
            (source := ModelSource(str(self.model), self.revision, "the model")).check()
            yield source

    def _registry(self, name: str) -> "AbstractContextManager[Registry]":
        from prmflow.registry.connection import open_registry

        return open_registry(self.workspace, name)

    @property
    def _params(self) -> "Params":
        from prmflow.workspace.folder import params_of

        return params_of(self.workspace)

    def _own_name(self) -> str:
        return self._params.registry.name
