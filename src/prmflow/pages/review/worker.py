"""`python -m prmflow.pages.review.worker ROOT FOLDER MODEL` prints each solution's id, step scores and threshold."""

import asyncio
import json
import os
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, redirect_stdout
from pathlib import Path
from typing import TextIO

from prmflow.config.document import read_document
from prmflow.core.errors import exit_on_error
from prmflow.evaluation.calibration import Calibration
from prmflow.model.batcher import BadSolutionError, Batcher
from prmflow.model.scores import Backend
from prmflow.pages.review.queue import BATCH_FILE, URGENT_FILE
from prmflow.registry.choice import ModelChoice
from prmflow.workspace.dvc.lock_file import locked_stages
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import own_model_loader

NICENESS = 10
"""The page and any run come first."""


async def print_scores(workspace: Workspace, model: str | None, folder: Path, output: TextIO) -> None:
    solutions = deque(_take(folder / BATCH_FILE))
    done = set[str]()
    async with _open_backend(workspace, model) as backend:
        batcher, scoring = Batcher(backend), backend.scoring
        if model is None and workspace.calibration.exists():
            scoring = Calibration.load(workspace.calibration).scoring
        while solutions:
            solutions.extendleft(_take(folder / URGENT_FILE))
            key, question, steps = solutions.popleft()
            if key in done:
                continue
            done.add(key)
            try:
                [probabilities] = await batcher.probabilities([(question, steps)])
                scores = scoring.step_scores(probabilities)
            except BadSolutionError:
                scores = []
            print(json.dumps([key, scores, scoring.threshold]), file=output, flush=True)


def _take(request: Path) -> list[tuple[str, str, list[str]]]:
    """Removes the file, since it holds the user's data, and a parent that is killed could not."""
    if not request.exists():
        return []
    solutions = list(json.loads(request.read_text()))
    request.unlink()
    return solutions


@asynccontextmanager
async def _open_backend(workspace: Workspace, model: str | None) -> AsyncIterator[Backend]:
    if model is None and _is_trained_with_current_parameters(workspace):
        from prmflow.hardware.devices import compute
        from prmflow.model.local import LocalBackend

        yield LocalBackend(await compute(own_model_loader(workspace.model, workspace, workspace.params())))
    else:
        async with ModelChoice(workspace, model or str(workspace.model)).open_backend() as backend:
            yield backend


def _is_trained_with_current_parameters(workspace: Workspace) -> bool:
    """Stored features are found by params.yaml, which may name another backbone by now."""
    trained_with = locked_stages(workspace).get("evaluate", {}).get("params", {}).get(workspace.params_file.name, {})
    return bool(trained_with) and trained_with.get("train") == read_document(workspace.params_file).get("train")


def main() -> None:
    os.nice(NICENESS)
    (root, folder, model), output = sys.argv[1:], sys.stdout
    with exit_on_error(), redirect_stdout(sys.stderr):
        asyncio.run(print_scores(Workspace(Path(root)), model or None, Path(folder), output))


if __name__ == "__main__":
    main()
