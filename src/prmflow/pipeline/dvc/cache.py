"""Repairs truncated files in DVC's cache. DVC trusts them, and would hand them to the next stage."""

import shutil
from pathlib import Path

from prmflow.core.files import atomic_write
from prmflow.core.progress import note
from prmflow.pipeline.dvc.internals import cached_file, has_hash, is_listing, listed_files
from prmflow.pipeline.dvc.lock_file import locked_stages
from prmflow.pipeline.dvc.remote import cache_folder
from prmflow.pipeline.workspace import Workspace


def repair_cache(workspace: Workspace) -> None:
    """Compares sizes with dvc.lock, which is quick. Only an output of the wrong size is hashed."""
    cache = cache_folder(workspace)
    for stage in locked_stages(workspace).values():
        for output in stage["outs"]:
            path, md5 = workspace.root / output["path"], output["md5"]
            hashes = {path: md5}
            if is_listing(md5):
                _repair(cache, md5, path)
                hashes = {path / name: each for name, each in listed_files(cache, md5).items()}
            copies = [cached_file(cache, each) for each in hashes.values()]
            if sum(copy.stat().st_size for copy in copies if copy.exists()) != output["size"]:
                for file, each in hashes.items():
                    _repair(cache, each, file)


def _repair(cache: Path, md5: str, output: Path) -> None:
    cached = cached_file(cache, md5)
    if not cached.exists() or has_hash(cached, md5):
        return
    if has_hash(output, md5):
        with atomic_write(cached) as draft:
            shutil.copyfile(output, draft)
        note(f"warning: {cached}, DVC's copy of {output}, was damaged, and was copied anew.")
    else:
        cached.unlink()
        note(f"warning: {cached}, DVC's copy of {output}, was damaged. Its stage runs again.")
