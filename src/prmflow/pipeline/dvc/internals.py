"""All that prmflow knows of DVC's private files: the cache's layout, the run cache and the rwlock file.

DVC has no public way to repair one cached file, to collect one tool's old outputs and no others (`dvc gc` would take
the user's data too), or to recover from a damaged rwlock file. tests/pipeline/test_dvc_internals.py checks each
function against the installed DVC.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from ruamel.yaml import YAML

from prmflow.core.files import Record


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


def has_hash(path: Path, md5: str) -> bool:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return found.hexdigest() == md5.removesuffix(".dir")


def cached_runs(cache: Path) -> Iterator[tuple[Path, Record]]:
    """Each file of the run cache, with its content, which has the form of a stage in dvc.lock."""
    for entry in cache.glob("runs/*/*/*"):
        yield entry, YAML(typ="safe").load(entry) or {}


def remove_damaged_rwlock(root: Path) -> None:
    """DVC rewrites this file in place, and refuses to run any stage once it was cut short."""
    if (rwlock := root / ".dvc" / "tmp" / "rwlock").exists():
        try:
            json.loads(rwlock.read_bytes())
        except ValueError:
            rwlock.unlink()
