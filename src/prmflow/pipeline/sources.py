"""Snapshots the data that prepare read, since the data folder changes and a registered version needs its own."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prmflow.core.errors import InputError, RunError
from prmflow.core.files import atomic_write
from prmflow.data.sources import problem_files
from prmflow.pipeline.workspace import Workspace

KEEP = ".keep"
"""Neither DVC nor MLflow stores an empty folder."""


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
