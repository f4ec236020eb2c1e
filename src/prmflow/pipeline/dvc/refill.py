"""Refilling the journal of samples from a stage's last output, so that a fresh clone pays only for what is new."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from prmflow.core.progress import note
from prmflow.core.tree import parse_tree
from prmflow.pipeline.workspace import Workspace
from prmflow.rollout.journal import Journal


def refill_journal(journal: Journal, workspace: Workspace, output: Path) -> None:
    """Restores samples from the last `output`. DVC has just deleted it, so it is read from DVC's cache."""
    lock, name = workspace.lock_file, output.relative_to(workspace.root).as_posix()
    if not lock.exists() or name not in lock.read_text(encoding="utf-8"):
        return
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException

    # Where the output was never pulled, its samples are drawn again.
    with suppress(FileNotFoundError, DvcException), DVCFileSystem(str(workspace.root)).open(name) as file:
        for line in islice(file, 1, None):
            try:
                tree = parse_tree(line)
            except (ValueError, LookupError, TypeError):
                note(
                    f"warning: the copy of {name} in DVC's cache is damaged. Samples that only it had are drawn again."
                )
            else:
                journal.add(tree.problem, tree.rollouts)
