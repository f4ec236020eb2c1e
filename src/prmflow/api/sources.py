"""Where a `RewardModel` comes from. A pickle holds this, and no weights."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from prmflow.config.versions import Registered
from prmflow.core.errors import InputError
from prmflow.inference.hardware import gpu_of_this_rank
from prmflow.inference.source import ModelSource
from prmflow.reward.batcher import BadSolutionError, Batcher
from prmflow.reward.loading import load_network
from prmflow.reward.network import Network
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import StepProbabilities


@dataclass(frozen=True)
class Source:
    model: str
    revision: str = "main"
    layout: str | None = None
    step_tag: str | None = None
    precision: str | None = None
    device: str | None = None
    workspace: Path | None = None
    """Whose registry holds the version, unless MLFLOW_TRACKING_URI names one."""
    modified: float | None = None
    """Of a folder. `datasets.map` reuses the results of an equal pickle, which a retrained model must not have."""

    def pinned(self) -> Self:
        """Names the same model in another process, whatever its current folder, and wherever an alias has moved."""
        if self.model.startswith("models:"):
            from prmflow.pipeline.workspace import Workspace
            from prmflow.registry.connection import open_registry

            named, workspace = Registered.parse(self.model), Workspace.find()
            with open_registry(workspace, named.name) as registry:
                model = f"models:/{named.name}/{named.version or registry.resolve(named.alias)}"
            return replace(self, model=model, workspace=workspace.root if workspace else None)
        if (folder := Path(self.model)).is_dir():
            modified = max((file.stat().st_mtime for file in folder.glob("*.json")), default=None)
            return replace(self, model=str(folder.resolve()), modified=modified)
        return self

    def load(self) -> "Network | Server":
        if self.model.startswith(("http://", "https://")):
            if self != Source(self.model):
                raise InputError("A server has loaded its model already. Give the other options to `prmflow serve`.")
            return Server(self.model)
        with self._checkpoint() as name:
            source = ModelSource(name, self.revision, "the model")
            device = self.device or gpu_of_this_rank()
            return load_network(source, self.layout, self.step_tag, precision=self.precision, device=device)

    @contextmanager
    def _checkpoint(self) -> Iterator[str]:
        if not self.model.startswith("models:"):
            yield self.model
            return
        from prmflow.pipeline.workspace import Workspace
        from prmflow.registry.connection import open_registry

        named, workspace = Registered.parse(self.model), Workspace(self.workspace) if self.workspace else None
        with open_registry(workspace, named.name) as registry, registry.checkpoint(named.version) as folder:
            yield str(folder)


class Server:
    """A running `prmflow serve`, for callers that are not coroutines. Each call is answered by one version."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.probabilities([])

    def probabilities(self, solutions: Sequence[Solution], stops_at_context: bool = False) -> list[StepProbabilities]:
        # On a thread of its own, since a notebook already runs an event loop on this one.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self._ask(solutions, stops_at_context)).result()

    async def _ask(self, solutions: Sequence[Solution], stops_at_context: bool) -> list[StepProbabilities]:
        from prmflow.reward.backends.remote import open_remote

        async def ask(solution: Solution) -> StepProbabilities:
            try:
                return (await batcher.probabilities([solution]))[0] if solution[1] else StepProbabilities([], [])
            except BadSolutionError as refusal:
                if stops_at_context:  # It is over the server's limit on a request.
                    return StepProbabilities([], [])
                raise refusal.cause from None

        async with open_remote(self._url, stops_at_context) as backend:
            self.scoring, batcher = backend.scoring, Batcher(backend)
            return await asyncio.gather(*map(ask, solutions))
