"""What `prmflow gc` can delete: old training checkpoints, samples, features, and outputs in DVC's cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from prmflow.config.hub import pinned_version
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import Params
from prmflow.config.section import PARENTS, PinnedVersion
from prmflow.core.files import Record, remove, size_of
from prmflow.core.problem import SPLITS, read_problems
from prmflow.workspace.dvc import repro
from prmflow.workspace.dvc.internals import cached_file, cached_runs, is_listing, listed_files
from prmflow.workspace.dvc.lock_file import all_stages, read_lock_file
from prmflow.workspace.dvc.storage import cache_folder, tracked_parents
from prmflow.workspace.folder import Workspace, git
from prmflow.workspace.needs import journals_in_use, running_backbone


@dataclass(frozen=True)
class Garbage:
    what: str
    size: int
    free: Callable[[], object]


def old_checkpoints(workspace: Workspace) -> list[Garbage]:
    """Checkpoints to delete. The latest is kept while the train stage is unfinished, so that it can resume."""
    folders = sorted(workspace.checkpoints.glob("*"), key=lambda folder: folder.stat().st_mtime)
    if folders and repro.stale_stages(workspace, "train"):
        folders.pop()
    return _garbage(f"checkpoints of unfinished trainings ({len(folders)})", folders)


def old_samples(workspace: Workspace, in_use: Iterable[Params]) -> list[Garbage]:
    """The samples of policies that no parameters in `in_use` name, and of problems that are no longer in a split."""
    policies = {name for params in in_use for name in journals_in_use(params)}
    folders = sorted(workspace.journals.glob("*"))
    others = [folder for folder in folders if folder.name not in policies]
    garbage = _garbage(f"samples of earlier policies ({len(others)})", others)
    if repro.stale_stages(workspace, "prepare"):  # The splits are not known until it has run.
        return garbage
    ids = {problem.id for split in (*SPLITS, "extra") for problem in read_problems(workspace.problems(split))}
    kept = (file for folder in folders if folder not in others for file in folder.rglob("*.jsonl"))
    gone = [file for file in kept if file.stem not in ids]
    return garbage + _garbage(f"samples of problems that are in no split ({len({file.stem for file in gone})})", gone)


def old_features(workspace: Workspace, params: TrainParams) -> list[Garbage]:
    """Features to delete. The latest are kept while train.mode is frozen, since the next run reads them."""
    folders = sorted(workspace.features.glob("*"), key=lambda folder: folder.stat().st_mtime)
    if folders and params.mode == "frozen":
        folders.pop()
    return _garbage(f"features of earlier backbones and layers ({len(folders)})", folders)


def old_parents(workspace: Workspace, params: TrainParams) -> list[Garbage]:
    """Copies of versions that the workspace no longer trains from. A run fetches one again if it needs it."""
    in_use = {workspace.root / pin.folder for pin in parents_in_use(params)}
    folders = sorted(set((workspace.root / PARENTS).glob("*")) - in_use)
    return _garbage(f"copies of earlier parents ({len(folders)})", folders)


def parents_in_use(params: TrainParams) -> set[PinnedVersion]:
    return set(filter(None, map(pinned_version, (params, running_backbone(params)))))


def old_outputs(workspace: Workspace, locks_in_use: Iterable[Record]) -> list[Garbage]:
    """Old outputs of prmflow's stages, and only from the workspace's own cache, since others may be shared."""
    cache = cache_folder(workspace)
    if workspace.root not in cache.parents:
        return []
    committed = all_stages(git(workspace.root, "show", "HEAD:./dvc.lock") or "")
    locks = (all_stages(read_lock_file(workspace)), committed, *locks_in_use)
    in_use = [out for lock in locks for stage in lock.values() for out in stage.get("outs", [])]
    needed = set(_cached_hashes(cache, [*in_use, *tracked_parents(workspace)]))
    # It may be the only copy of the data that an earlier version was made from.
    sources = workspace.sources.relative_to(workspace.root).as_posix()
    unneeded: set[str] = set()
    entries = []
    for entry, run in cached_runs(cache):
        if "prmflow.stages" in str(run.get("cmd")):
            outs = [out for out in run.get("outs", []) if out["path"] != sources]
            if hashes := set(_cached_hashes(cache, outs)) - needed:
                unneeded |= hashes
                entries.append(entry)
    # Files go first, then the listings of folders, then the runs, so that an interrupted gc can find what is left.
    ordered = [cached_file(cache, md5) for md5 in sorted(unneeded, key=is_listing)] + entries
    return _garbage("earlier outputs in DVC's cache", ordered)


def _cached_hashes(cache: Path, outs: Iterable[Record]) -> Iterator[str]:
    for out in (each for each in outs if "md5" in each):  # A user's stage may write to a URL.
        for md5 in (out["md5"], *listed_files(cache, out["md5"]).values()):
            if cached_file(cache, md5).exists():
                yield md5


def _garbage(what: str, paths: Sequence[Path]) -> list[Garbage]:
    return [Garbage(what, sum(map(size_of, paths)), partial(_remove_all, paths))] if paths else []


def _remove_all(paths: Iterable[Path]) -> None:
    for path in paths:
        remove(path)
