"""The workspace's DVC remote and cache."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ruamel.yaml import YAML

from prmflow.config.document import write_document
from prmflow.core.errors import RunError, without_credentials
from prmflow.core.files import Record, atomic_write
from prmflow.core.progress import note
from prmflow.workspace.dvc.internals import (
    cached_file,
    contact_remote,
    fetch_from,
    has_hash,
    is_listing,
    listed_files,
    pull_from,
    read_config,
)
from prmflow.workspace.dvc.lock_file import STAGES, locked_stages
from prmflow.workspace.dvc.repro import run_dvc
from prmflow.workspace.folder import Workspace

PUBLIC_OPTIONS = ("url", "endpointurl", "region", "account_name", "projectname")


def default_remote(workspace: Workspace) -> Record:
    """The default remote's options, including keys. Empty if there is none."""
    config = read_config(workspace.root)
    return dict(config["remote"].get(config["core"].get("remote", "").lower(), {}))


def public_part(remote: Record) -> Record:
    return {name: without_credentials(str(remote[name])).partition("?")[0] for name in PUBLIC_OPTIONS if name in remote}


def cache_folder(workspace: Workspace) -> Path:
    return Path(read_config(workspace.root)["cache"].get("dir") or workspace.root / ".dvc/cache").resolve()


def _data_pointers(workspace: Workspace) -> list[str]:
    """The .dvc files of data that the user has put under DVC."""
    data = workspace.root / workspace.params().prepare.data
    files = [data.with_name(f"{data.name}.dvc"), *data.rglob("*.dvc")]
    return [str(file) for file in files if file.is_file() and workspace.root in file.resolve().parents]


def pointers(workspace: Workspace) -> list[str]:
    return [*_data_pointers(workspace), *map(str, filter(Path.exists, [workspace.parent_pointer]))]


def tracked_parents(workspace: Workspace) -> list[Record]:
    """The outputs in parent.dvc."""
    file = workspace.parent_pointer
    return list((YAML(typ="safe").load(file) or {}).get("outs", [])) if file.exists() else []


def track_parents(workspace: Workspace, folders: Sequence[str]) -> None:
    """So that `dvc pull` brings a clone what it trains from. DVC has their weights already, as an earlier model's."""
    if not folders:
        workspace.parent_pointer.unlink(missing_ok=True)
    elif [out["path"] for out in tracked_parents(workspace) if "md5" in out] != list(folders):
        # `dvc add` would put its file beside them, where Git does not look.
        write_document(workspace.parent_pointer, {"outs": [{"path": folder, "hash": "md5"} for folder in folders]})
        _commit(workspace, [workspace.parent_pointer.name], "the parent")


def push(workspace: Workspace) -> None:
    """Pushes the outputs, and the data that is under DVC as it is now. No command here writes to the data."""
    if added := list(filter(_is_added, _data_pointers(workspace))):
        _commit(workspace, added, "the data, which is as you left it")
    if (result := run_dvc(workspace, "push", *STAGES, *pointers(workspace))).returncode:
        raise _failure(result.stderr.strip())


def _is_added(pointer: str) -> bool:
    """Whether it is for data that is there, and that no other repository or URL is the source of."""
    entry = YAML(typ="safe").load(Path(pointer))
    return "deps" not in entry and all((Path(pointer).parent / out["path"]).exists() for out in entry["outs"])


def _commit(workspace: Workspace, files: Sequence[str], what: str) -> None:
    if (result := run_dvc(workspace, "commit", "--force", "--no-relink", *files)).returncode:
        raise RunError(f"DVC could not record {what}. {result.stderr.strip()}")


def check_reachable(workspace: Workspace) -> None:
    try:
        contact_remote(workspace.root)
    except Exception as error:  # Each kind of remote has errors of its own.
        raise _failure(str(error)) from None


def pull(workspace: Workspace, remote: Record, stages: Sequence[str]) -> None:
    """Pulls whatever the remote has of these stages. A failure only prints a note."""
    with _noting_failure(remote):
        pull_from(workspace.root, remote, stages)


def fetch(workspace: Workspace, remote: Record, files: Mapping[Path, str]) -> None:
    """Writes those files whose hashes the remote has. A failure only prints a note."""
    with _noting_failure(remote):
        fetch_from(workspace.root, remote, files)


@contextmanager
def _noting_failure(remote: Record) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note(f"Could not pull from {public_part(remote)['url']}: {without_credentials(str(error))[:300]}")


def _failure(cause: str) -> RunError:
    return RunError(
        f"The DVC remote failed. Check its address and keys, and run again. {without_credentials(cause)[-600:]}"
    )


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
