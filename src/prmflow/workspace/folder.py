"""A workspace: where things are in it, its lock, and its Git repository. dvc.yaml names the same paths."""

import hashlib
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from prmflow.config.document import read_document, validate
from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.labels import training_trees
from prmflow.core.problem import Problem, read_problems
from prmflow.core.tree import Tree, read_trees
from prmflow.workspace.dvc.internals import process_using

HELD_OUT_SPLITS = ("validation", "test", "extra")


class BusyError(RunError):
    pass


class Workspace:
    def __init__(self, root: Path, home: Path | None = None) -> None:
        """`home` is the workspace that this is a temporary copy of. The two share their samples and features."""
        self.root = root.resolve()
        self.home = (home or root).resolve()
        self.params_file = self.root / "params.yaml"
        self.lock_file = self.root / "dvc.lock"
        self.splits_lock = self.root / "splits.lock"
        self.outputs = self.root / "outputs"
        self.sources = self.outputs / "sources"
        """The data as prepare read it."""
        self.skipped = self.outputs / "problems" / "skipped.jsonl"
        self.labels = self.outputs / "labels.jsonl"
        self.weights = self.outputs / "weights"
        """What training gave. Only calibration reads it."""
        self.model = self.outputs / "model"
        self.calibration = self.outputs / "tuning.json"
        self.report = self.root / "report.html"
        self.headline = self.root / "headline.json"
        self.parent_pointer = self.root / "parent.dvc"
        """Has DVC track the copy of a warm start's parent."""
        self.state = self.root / ".prmflow"
        """Local state that DVC and Git do not track."""
        self.trained = self.state / "trained"
        """A finished training's result, until DVC has its own copy."""
        self.registered = self.state / "registered"
        """An empty file for each version that this workspace registered, named after its logged model."""
        self.last_registry = self.state / "registry.txt"
        """The address of the registry that the last run used. Empty for the workspace's own."""
        self.watched = self.state / "watched"
        """Is there while a flow has an MLflow run open, to which it passes on what training writes here."""
        self.journals = self.home / ".prmflow" / "samples"
        self.checkpoints = self.home / ".prmflow" / "checkpoints"
        self.features = self.home / ".prmflow" / "features"

    @classmethod
    def find(cls) -> Self | None:
        """The workspace that the current folder is in."""
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (folder / "params.yaml").is_file() and (folder / "dvc.yaml").is_file():
                return cls(folder)
        return None

    @classmethod
    def current(cls) -> Self:
        if (workspace := cls.find()) is None:
            raise InputError(
                f"{Path.cwd()} is not in a workspace: found no params.yaml with a dvc.yaml. "
                "Change to one, or make one with `prmflow init DIR`."
            )
        return workspace

    def params(self) -> Params:
        return validate(read_document(self.params_file), self.root)

    def problems(self, split: str) -> Path:
        return self.outputs / "problems" / f"{split}.jsonl"

    def imported(self, split: str) -> Path:
        return self.outputs / "imported" / f"{split}.jsonl"

    def all_problems(self, split: str) -> Iterator[Problem]:
        """Those to sample, and those of the imported labels."""
        yield from read_problems(self.problems(split))
        yield from (tree.problem for tree in read_trees(self.imported(split)))

    @property
    def training_files(self) -> list[Path]:
        return [self.labels, self.imported("train")]

    def training_trees(self) -> Iterator[Tree]:
        return training_trees(self.training_files)

    def samples(self, split: str) -> Path:
        return self.outputs / "samples" / f"{split}.jsonl"

    def scores(self, split: str) -> Path:
        return self.outputs / "scores" / f"{split}.jsonl"

    def metrics(self, name: str) -> Path:
        """`name` may be a stage's, such as generate@train."""
        return self.root / "metrics" / f"{name.replace('@', '-')}.json"

    def plot(self, name: str) -> Path:
        return self.root / "metrics" / "plots" / f"{name}.json"

    def timing(self, stage: str) -> Path:
        """The stage's timings. They are not a DVC output, since outputs must be the same on every run."""
        return self.state / "timings" / f"{stage}.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the workspace for one run. DVC releases its own lock during a stage, so two runs could interleave.

        The thread that holds the lock may take it again.
        """
        self.state.mkdir(exist_ok=True)
        try:
            lock = FileLock(self.state / "run.lock", is_singleton=True).acquire(timeout=0)
        except Timeout:
            raise BusyError(f"Another run is going on in {self.root}. Wait for it to end, or stop it.") from None
        with lock:
            if pid := process_using(self.root, self.outputs):
                raise BusyError(f"DVC is running a stage in {self.root}, as process {pid}. Wait for it, or stop it.")
            yield


def params_of(workspace: Workspace | None) -> Params:
    """The workspace's parameters, or the defaults outside a workspace."""
    return workspace.params() if workspace else Params()


def git(root: Path, *arguments: str) -> str | None:
    """The command's output, or None if it failed or there is no Git."""
    try:
        result = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return result.stdout.strip() if result.returncode == 0 else None


def blob_hash(path: Path) -> str:
    """The name that Git gives this content, whenever it is committed."""
    with path.open("rb") as file:
        header = f"blob {path.stat().st_size}\0".encode()
        return hashlib.file_digest(file, lambda: hashlib.sha1(header, usedforsecurity=False)).hexdigest()
