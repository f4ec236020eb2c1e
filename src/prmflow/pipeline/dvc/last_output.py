"""Reading a stage's last output while the stage runs again."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from prmflow.core.progress import note
from prmflow.core.tree import Tree, parse_tree
from prmflow.pipeline.workspace import Workspace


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
