"""From a version to its commit and its data files. The registry has their hashes, by which DVC or Git finds them."""

import shlex
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.hub import LOCK
from prmflow.config.plugins import INSTALLED
from prmflow.core.errors import InputError
from prmflow.core.files import Record, write_json
from prmflow.registry.connection import Registry
from prmflow.registry.lineage import LOCK_BLOB_TAG
from prmflow.workspace.dvc import storage
from prmflow.workspace.dvc.dependencies import PROMPTED
from prmflow.workspace.dvc.internals import has_hash, hash_of
from prmflow.workspace.folder import Workspace, blob_hash, git

LOCK_COMMIT_TAG = "prmflow.lock_commit"
HASHES, COPY, REMOTE = "data.json", "data", "remote.json"
"""Records of a version. It has the second only under registry.copy_data, or if an earlier release registered it."""


def commit_command(workspace: Workspace, message: str) -> str | None:
    """None if all that describes the run is committed, or there is no Git. The data is for the user to add."""
    own = (workspace.params_file, workspace.lock_file, workspace.splits_lock, workspace.headline)
    paths = [*map(str, (*own, "dvc.yaml", ".dvc/config", LOCK, INSTALLED, PROMPTED)), *storage.pointers(workspace)]
    listings = (("ls-files", "--others", "--exclude-standard"), ("diff", "--name-only", "--relative", "HEAD"))
    changed = {name for each in listings for name in (git(workspace.root, *each, "-z", "--", *paths) or "").split("\0")}
    if not (names := sorted(changed - {""})):
        return None
    return f"{shlex.join(['git', 'add', *names])} && {shlex.join(['git', 'commit', '-m', message])}"


def commit_of(version: ModelVersion, workspace: Workspace | None) -> str | None:
    """The first commit, on any branch of the workspace's repository."""
    if LOCK_COMMIT_TAG in version.tags or not (workspace and LOCK_BLOB_TAG in version.tags):
        return version.tags.get(LOCK_COMMIT_TAG)
    search = ("--branches", "--remotes", "HEAD", f"--find-object={version.tags[LOCK_BLOB_TAG]}", "--", "dvc.lock")
    commits = git(workspace.root, "log", "--format=%H", "--no-patch", "--topo-order", *search)
    return commits.split()[-1] if commits else None


def tag_commits(registry: Registry, workspace: Workspace) -> None:
    """So that they can be read in MLflow, where the repository is not at hand."""
    for version in registry.versions():
        if LOCK_COMMIT_TAG not in version.tags and (commit := commit_of(version, workspace)):
            registry.tags.set(version, LOCK_COMMIT_TAG, commit)


def write_data_records(folder: Path, workspace: Workspace) -> None:
    files = sorted(file for file in workspace.sources.rglob("*") if file.is_file() and file.stat().st_size)
    hashes = {
        file.relative_to(workspace.sources).as_posix(): {"md5": hash_of(file), "git": blob_hash(file)} for file in files
    }
    write_json(folder / HASHES, {"files": hashes})
    write_json(folder / REMOTE, storage.public_part(storage.default_remote(workspace)))


def fetch_data(registry: Registry, version: ModelVersion, folder: Path, new: Workspace, home: Workspace | None) -> None:
    """Fills `folder` with the files that the version was made from. `new` is the DVC project that fetches them."""
    if registry.has_record(version, COPY):
        with registry.record(version, COPY) as copy:
            shutil.copytree(copy, folder, dirs_exist_ok=True)
        return
    files: dict[str, Record] = registry.json_of(version, HASHES)["files"]
    for name in files:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"Version {version.version} names a data file outside its folder. Choose another version.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)

    def missing() -> list[str]:
        return [name for name, hashes in files.items() if not has_hash(folder / name, hashes["md5"])]

    for name, hashes in files.items():
        _from_workspace(home, name, hashes, folder / name)
    for store in stores_of(registry, version, home):
        if names := missing():
            storage.fetch(new, store, {folder / name: files[name]["md5"] for name in names})
    if names := missing():
        raise InputError(
            f"Version {version.version} was made from {', '.join(names[:5])}, which no DVC cache, DVC remote or Git "
            "repository here has as it was then. Run this in the workspace that registered it, or in a clone with the "
            "data or its DVC remote."
        )


def stores_of(registry: Registry, version: ModelVersion, home: Workspace | None) -> Iterator[Record]:
    """The DVC remotes that may have a version's files, the nearest first. A DVC cache has the layout of a remote."""
    own = storage.default_remote(home) if home else {}
    if home and storage.cache_folder(home).is_dir():
        yield {"url": str(storage.cache_folder(home))}
    if own:
        yield own
    recorded = registry.json_of(version, REMOTE)
    if recorded and recorded != storage.public_part(own):
        yield recorded


def _from_workspace(home: Workspace | None, name: str, hashes: Record, target: Path) -> None:
    """From the data folder, or from any commit."""
    root = home.root if home else Path()
    data = root / (home.params().prepare.data if home else "data")
    if has_hash(file := data / name if data.is_dir() else data, hashes["md5"]):
        shutil.copyfile(file, target)
    elif git(root, "cat-file", "-t", "--end-of-options", hashes["git"]) == "blob":
        with target.open("wb") as output:
            subprocess.run(["git", "cat-file", "blob", hashes["git"]], cwd=root, stdout=output)
