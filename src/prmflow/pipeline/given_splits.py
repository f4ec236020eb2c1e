"""A workspace's splits.lock. Where there is none yet, the last outputs of prepare tell what was given."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice, product

from filelock import FileLock

from prmflow.config.preparation import Prepare
from prmflow.core.files import parse_record
from prmflow.core.problem import SPLITS, Problem
from prmflow.core.progress import beat, note
from prmflow.data.collection import Collection
from prmflow.data.splits_lock import GROUP, LABELS, PROBLEM, SplitsLock, wording_of
from prmflow.pipeline.dvc.lock_file import locked_stages
from prmflow.pipeline.workspace import Workspace


@contextmanager
def extending_splits(workspace: Workspace, collection: Collection, params: Prepare) -> Iterator[SplitsLock]:
    """Sweeps and experiments share the lock of the workspace that they came from, as they share its registry."""
    owner = Workspace(Workspace(workspace.home).splits_lock.resolve().parent)
    owner.state.mkdir(exist_ok=True)
    with FileLock(owner.state / "splitting.lock"):  # Queued experiments run side by side.
        yield (lock := given_splits(owner, collection, params))
        lock.write(owner.splits_lock)


def given_splits(workspace: Workspace, collection: Collection, params: Prepare) -> SplitsLock:
    if workspace.splits_lock.exists() or not (stage := locked_stages(workspace).get("prepare")):
        return SplitsLock.read(workspace.splits_lock, params.split_revision)
    lock = SplitsLock(stage["params"]["params.yaml"]["prepare"].get("split_revision", 1))
    for kind, split, problem in _last_problems(workspace):
        lock.add(wording_of(problem), split if split in SPLITS else "test")
        if split in SPLITS:
            lock.add((kind, problem.id), split)
            if problem.group and not collection.marks.held_out(problem):
                lock.add((GROUP, problem.group), split)
    for tree, group in collection.groups.items():  # The outputs do not hold these.
        for split in lock.splits_of((LABELS, tree.problem.id)):
            lock.add((GROUP, group), split)
    return SplitsLock(params.split_revision, lock.hashes)


def _last_problems(workspace: Workspace) -> Iterator[tuple[str, str, Problem]]:
    """DVC deletes a stage's outputs before it runs, so they are read from its cache or its remote."""
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException

    outputs = {PROBLEM: workspace.problems, LABELS: workspace.imported}
    unread, files = set(product(outputs, (*SPLITS, "extra"))), DVCFileSystem(str(workspace.root))
    for kind, split in sorted(unread):
        name = f"/{outputs[kind](split).relative_to(workspace.root).as_posix()}"
        with suppress(OSError, DvcException, ValueError, LookupError, TypeError), files.open(name) as file:
            for record in map(parse_record, islice(file, 1, None)):
                beat()
                yield kind, split, Problem(**record.get("problem", record))
            unread.remove((kind, split))
    if unread:
        note(
            f"warning: there is no {workspace.splits_lock.name}, and DVC lacks the last run's splits, so they are "
            "drawn from the data again. If another clone has that file, commit it there and use it here."
        )
