"""dvc.lock: the hashes of what each stage last read and wrote, and reading those outputs back from DVC's cache."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from prmflow.core.progress import note
from prmflow.core.tree import Tree, parse_tree
from prmflow.sampling.journal import Journal
from prmflow.workspace.folder import Workspace

STAGES = (
    "prepare",
    "generate@train",
    "annotate",
    "train",
    "generate@validation",
    "generate@test",
    "generate@extra",
    "evaluate",
    "search",
)
"""Training comes before the held-out samples, so that a run which cannot train wastes none."""
HEADLINE = "headline"
"""A last stage, which only picks figures. No version records it."""


def locked_stages(workspace: Workspace) -> dict[str, Any]:
    return own_stages(read_lock_file(workspace))


def read_lock_file(workspace: Workspace) -> str:
    return workspace.lock_file.read_text(encoding="utf-8") if workspace.lock_file.exists() else ""


def own_stages(lock_file: str) -> dict[str, Any]:
    """Without those that the user added, which shape no model and may lack `deps`, `outs` or hashes."""
    return {name: stage for name, stage in all_stages(lock_file).items() if name in STAGES}


def all_stages(lock_file: str) -> dict[str, Any]:
    return dict((YAML(typ="safe").load(lock_file) or {}).get("stages", {}))


def last_trees(workspace: Workspace, output: Path) -> Iterator[Tree]:
    """DVC has just deleted `output`, so it is read from DVC's cache. One that was never pulled has no trees."""
    lock, name = workspace.lock_file, output.relative_to(workspace.root).as_posix()
    if not lock.exists() or name not in lock.read_text(encoding="utf-8"):
        return
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException

    with suppress(FileNotFoundError, DvcException), DVCFileSystem(str(workspace.root)).open(f"/{name}") as file:
        for line in islice(file, 1, None):
            try:
                yield parse_tree(line)
            except (ValueError, LookupError, TypeError):
                note(f"warning: the copy of {name} in DVC's cache is damaged. What only it had is requested again.")


def refill_journal(journal: Journal, workspace: Workspace, output: Path) -> None:
    """So that a fresh clone pays only for the samples that are new."""
    for tree in last_trees(workspace, output):
        journal.add(tree.problem, tree.rollouts)
