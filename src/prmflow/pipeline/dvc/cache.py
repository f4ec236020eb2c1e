"""Files in DVC's cache that were cut short. DVC trusts them, and would hand them to the next stage."""

import hashlib
import json
import shutil
from pathlib import Path

from prmflow.core.files import Record, staged
from prmflow.core.progress import note
from prmflow.pipeline.dvc.remote import cache_folder
from prmflow.pipeline.dvc.repro import locked_stages
from prmflow.pipeline.workspace import Workspace


def mend_cache(workspace: Workspace) -> None:
    """Compares sizes with dvc.lock, which is quick. Only an output of the wrong size is read."""
    objects = cache_folder(workspace) / "files" / "md5"
    for stage in locked_stages(workspace).values():
        for output in stage.get("outs", []):
            files = {path: _object(objects, md5) for path, md5 in _members(workspace, objects, output).items()}
            cached = {path: file for path, file in files.items() if file.exists()}
            if sum(file.stat().st_size for file in cached.values()) != output["size"]:
                for path, file in cached.items():
                    _mend(file, path)


def _members(workspace: Workspace, objects: Path, output: Record) -> dict[Path, str]:
    """An output's files, each with its hash."""
    path, listing = workspace.root / output["path"], _object(objects, output["md5"])
    if listing.suffix != ".dir":
        return {path: output["md5"]}
    if listing.exists():
        _mend(listing, path)
    if not listing.exists():
        return {}
    return {path / each["relpath"]: each["md5"] for each in json.loads(listing.read_bytes())}


def _mend(cached: Path, output: Path) -> None:
    if _md5(cached) == (md5 := cached.parent.name + cached.stem):
        return
    if output.is_file() and _md5(output) == md5:
        with staged(cached) as draft:
            shutil.copyfile(output, draft)
        note(f"warning: {cached}, DVC's copy of {output}, was damaged, and was copied anew.")
    else:
        cached.unlink()
        note(f"warning: {cached}, DVC's copy of {output}, was damaged. Its stage runs again.")


def _object(objects: Path, md5: str) -> Path:
    return objects / md5[:2] / md5[2:]


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
