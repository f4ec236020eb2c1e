"""What a workspace keeps of its data beside the prepared problems: a snapshot of the files, and splits.lock."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice, product
from pathlib import Path

from filelock import FileLock

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError, RunError
from prmflow.core.files import atomic_write, parse_record
from prmflow.core.problem import SPLITS, Problem
from prmflow.core.progress import beat, note
from prmflow.data.collection import Collection
from prmflow.data.placement import GROUP, LABELS, PROBLEM, SplitsLock, wording_of
from prmflow.data.sources import problem_files
from prmflow.workspace.dvc.lock_file import locked_stages
from prmflow.workspace.folder import Workspace

KEEP = ".keep"
"""Neither DVC nor MLflow stores an empty folder."""


@contextmanager
def extending_splits(workspace: Workspace, collection: Collection, params: PrepareParams) -> Iterator[SplitsLock]:
    """Sweeps and experiments share the lock of the workspace that they came from, as they share its registry."""
    owner = Workspace(Workspace(workspace.home).splits_lock.resolve().parent)
    owner.state.mkdir(exist_ok=True)
    with FileLock(owner.state / "splitting.lock"):  # Queued experiments run side by side.
        yield (lock := given_splits(owner, collection, params))
        lock.write(owner.splits_lock)


def given_splits(workspace: Workspace, collection: Collection, params: PrepareParams) -> SplitsLock:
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


@contextmanager
def copying_sources(workspace: Workspace, name: str) -> Iterator[None]:
    """Copies the data, and raises if it changes meanwhile: DVC hashes a stage's inputs only after it ends."""
    before = _listing(data := workspace.root / name)
    if len(before) < len(problem_files(workspace.home / name)):
        raise InputError(f"DVC left untracked files out of this experiment. Run `git add {name}` first.")
    with atomic_write(workspace.sources) as draft:
        draft.mkdir()
        (draft / KEEP).touch()
        for file in before:
            target = _copy_of(file, data, draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        yield
        if _listing(data) != before:
            raise RunError(f"{data} changed while it was read. Run again once its files are whole.")


def was_all_read(workspace: Workspace, name: str) -> bool:
    """Whether the data is as prepare read it. DVC takes a file for read that arrived just after that stage's end."""
    data, read = workspace.root / name, {file for file in workspace.sources.rglob("*") if file.is_file()}
    copies = {_copy_of(file, data, workspace.sources): file for file in problem_files(data)}
    return read - {workspace.sources / KEEP} == copies.keys() and all(filecmp.cmp(*pair) for pair in copies.items())


def restore_sources(copy: Path, data: Path) -> None:
    if (copy / data.name).is_file():
        data.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(copy / data.name, data)
    else:
        shutil.copytree(copy, data, dirs_exist_ok=True)


def _copy_of(file: Path, data: Path, folder: Path) -> Path:
    return folder / (file.relative_to(data) if data.is_dir() else file.name)


def _listing(data: Path) -> dict[Path, tuple[int, int]]:
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in problem_files(data)}
