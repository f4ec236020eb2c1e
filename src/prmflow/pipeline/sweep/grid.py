"""A grid of parameter values, and the copy of a workspace that it runs in."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from prmflow.config.document import Document, assign, read_document, validate
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.files import write_text
from prmflow.pipeline.creation import DVC_CONFIG
from prmflow.pipeline.dvc.remote import cache_folder
from prmflow.pipeline.preflight import check_models
from prmflow.pipeline.workspace import Workspace

Grid = dict[str, list[str]]
"""Each parameter's values, as YAML."""

NOT_SHARED = {"params.yaml", "dvc.yaml", "dvc.lock", "outputs", "metrics", "mlflow.db", "mlartifacts", "reproduced"}
# Choosing between runs is tuning.
TEST_UNSEEN = ("generate.samples.test=0", "generate.samples.extra=0")


@dataclass(frozen=True)
class Trial:
    values: dict[str, str]
    document: Document
    params: Params


def read_grid(assignments: Sequence[str]) -> Grid:
    grid = {}
    for assignment in assignments:
        key, _, text = map(str.strip, assignment.partition("="))
        try:
            values = YAML(typ="safe", pure=True).load(f"[{text}]")
        except YAMLError:
            values = []
        if not values or key in grid:
            raise InputError(f"--grid takes each key once, as in train.loss=soft,hard, and got {assignment!r}.")
        grid[key] = [each if isinstance(each, str) else json.dumps(each) for each in values]
    return grid


def trials(workspace: Workspace, grid: Grid) -> list[Trial]:
    """Every combination, checked."""
    # A search that does not vary is not worth its cost.
    search = "search.split=validation" if any(key.startswith("search.") for key in grid) else "search.method=none"
    found = []
    for combination in product(*grid.values()):
        values, document = dict(zip(grid, combination, strict=True)), read_document(workspace.params_file)
        assignments = [f"{key}={value}" for key, value in values.items()]
        for assignment in (*assignments, search, *TEST_UNSEEN):
            assign(document, assignment)
        try:
            check_models(workspace, params := validate(document, workspace.root))
        except InputError as error:
            raise InputError(f"With {', '.join(assignments)}: {error}") from None
        found.append(Trial(values, document, params))
    return found


@contextmanager
def side_workspace(workspace: Workspace) -> Iterator[Workspace]:
    """Shares the workspace's files, samples, features and DVC cache, and leaves its parameters and results as they are.

    DVC's run cache is part of that cache, so a stage that has ever run with the same inputs is not run again.
    """
    cache = cache_folder(workspace)
    workspace.state.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="sweep-", dir=workspace.state) as folder:
        side = Workspace(Path(folder))
        for entry in workspace.root.iterdir():
            if entry.name not in NOT_SHARED and not entry.name.startswith("."):
                (side.root / entry.name).symlink_to(entry)
        shutil.copy(workspace.root / "dvc.yaml", side.root)
        write_text(side.root / ".dvcignore", "__pycache__/\n")
        write_text(side.root / ".dvc" / "config", f'{DVC_CONFIG}    no_scm = true\n[cache]\n    dir = "{cache}"\n')
        side.state.mkdir()
        for own, shared in ((side.journals, workspace.journals), (side.features, workspace.features)):
            shared.mkdir(exist_ok=True)
            own.symlink_to(shared)
        yield side
