"""All that prmflow knows of DVC's private side: the cache's layout, the rwlock file, and the Config and Repo classes.

DVC has no public way to repair one cached file, to collect one tool's old outputs and no others (`dvc gc` would take
the user's data too), to tell which files a stage is using, to recover from a damaged rwlock file, to read its merged
settings and its ignore rules, or to pull from a remote that is in no file. tests/workspace/test_dvc_internals.py,
tests/pages/review/test_runs.py and tests/data/test_sources.py check each function against the installed DVC.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml import YAML

from prmflow.core.files import Record

RWLOCK = Path(".dvc/tmp/rwlock")


def cached_file(cache: Path, md5: str) -> Path:
    """Where the cache keeps the file that dvc.lock gives this hash, whether or not it is there."""
    return cache / "files" / "md5" / md5[:2] / md5[2:]


def is_listing(md5: str) -> bool:
    """A folder is cached as its files and a listing of them."""
    return md5.endswith(".dir")


def listed_files(cache: Path, md5: str) -> dict[str, str]:
    """The hash of each file in a cached folder, by its relative path. Empty if the listing is not in the cache."""
    listing = cached_file(cache, md5)
    if not is_listing(md5) or not listing.exists():
        return {}
    return {entry["relpath"]: entry["md5"] for entry in json.loads(listing.read_bytes())}


def hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def has_hash(path: Path, md5: str) -> bool:
    return path.is_file() and hash_of(path) == md5.removesuffix(".dir")


def cached_runs(cache: Path) -> Iterator[tuple[Path, Record]]:
    """Each file of the run cache, with its content, which has the form of a stage in dvc.lock."""
    for entry in cache.glob("runs/*/*/*"):
        yield entry, YAML(typ="safe").load(entry) or {}


def remove_damaged_rwlock(root: Path) -> None:
    """DVC rewrites this file in place, and refuses to run any stage once it was cut short."""
    if (rwlock := root / RWLOCK).exists():
        try:
            json.loads(rwlock.read_bytes())
        except ValueError:
            rwlock.unlink()


def is_in_use(root: Path, path: Path) -> bool:
    """Whether a running stage reads or writes `path`, or a folder that holds it."""
    path = path.parent.resolve() / path.name
    return any(path.is_relative_to((root / name).resolve()) for name, _ in _held(root))


def process_using(root: Path, folder: Path) -> int | None:
    """The id of a DVC process whose stage reads or writes something in `folder`."""
    return next((pid for name, pid in _held(root) if (root / name).is_relative_to(folder)), None)


def _held(root: Path) -> list[tuple[str, int]]:
    """Each path that a running DVC command holds, with that command's process."""
    try:
        locks = json.loads((root / RWLOCK).read_bytes())
    except (OSError, ValueError):  # DVC rewrites the file in place, just before a stage and just after it.
        return []
    holders = [(name, holder) for name, holders in locks.get("read", {}).items() for holder in holders]
    holders += locks.get("write", {}).items()
    return [(name, holder["pid"]) for name, holder in holders if _is_running(holder["pid"])]


def _is_running(pid: int) -> bool:
    """A process that was killed keeps its id until it is reaped, which may take seconds."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def unignored_files(root: Path, folder: Path) -> list[str]:
    """Those that DVC hashes for a folder."""
    from dvc.fs import localfs
    from dvc.ignore import DvcIgnoreFilter

    return list(DvcIgnoreFilter(localfs, str(root)).find(localfs, str(folder)))


def read_config(root: Path) -> Record:
    from dvc.config import Config

    return dict(Config(str(root / ".dvc")))


def contact_remote(root: Path) -> None:
    from dvc.repo import Repo

    with Repo(str(root)) as repo:
        store = repo.cloud.get_remote_odb()
        store.fs.exists(store.path)


def pull_from(root: Path, remote: Record, stages: Sequence[str]) -> None:
    with _with_remote(root, remote) as repo:
        targets = [f"{root / 'dvc.yaml'}:{stage}" for stage in stages]
        repo.pull(targets, remote="source", allow_missing=True, force=True)


def fetch_from(root: Path, remote: Record, files: Mapping[Path, str]) -> None:
    """Writes each file whose hash the remote has."""
    with _with_remote(root, remote) as repo:
        store = repo.cloud.get_remote_odb("source")
        for file, md5 in files.items():
            if store.exists(md5):
                store.fs.get_file(store.oid_to_path(md5), str(file))


def _with_remote(root: Path, remote: Record) -> Any:
    """The remote's options are given in memory, so that no key is copied into a file."""
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    return Repo(str(root), config={"remote": {"source": remote}})
