"""The workspace's DVC remote and cache."""

import logging
import subprocess
from collections.abc import Sequence
from pathlib import Path

from prmflow.core.errors import RunError, without_credentials
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.pipeline.dvc.repro import DVC, STAGES
from prmflow.pipeline.workspace import Workspace

PUBLIC_OPTIONS = ("url", "endpointurl", "region", "account_name", "projectname")


def default_remote(workspace: Workspace) -> Record:
    """Its options, keys included. Empty if there is none."""
    from dvc.config import Config

    config = Config(str(workspace.root / ".dvc"))
    return dict(config["remote"].get(config["core"].get("remote", "").lower(), {}))


def public_part(remote: Record) -> Record:
    return {name: without_credentials(str(remote[name])).partition("?")[0] for name in PUBLIC_OPTIONS if name in remote}


def cache_folder(workspace: Workspace) -> Path:
    from dvc.config import Config

    return Path(Config(str(workspace.root / ".dvc"))["cache"].get("dir") or workspace.root / ".dvc/cache").resolve()


def data_pointers(workspace: Workspace) -> list[str]:
    """The .dvc files of data that the user has put under DVC."""
    data = workspace.root / workspace.params().prepare.data
    files = [data.with_name(f"{data.name}.dvc"), *data.rglob("*.dvc")]
    return [str(file) for file in files if file.is_file() and workspace.root in file.resolve().parents]


def push(workspace: Workspace) -> None:
    command = [*DVC, "push", *STAGES, *data_pointers(workspace)]
    result = subprocess.run(command, cwd=workspace.root, capture_output=True, text=True)
    if result.returncode:
        raise _failure(result.stderr.strip())


def check_reachable(workspace: Workspace) -> None:
    from dvc.repo import Repo

    try:
        with Repo(str(workspace.root)) as repo:
            store = repo.cloud.get_remote_odb()
            store.fs.exists(store.path)
    except Exception as error:  # Each kind of remote has errors of its own.
        raise _failure(str(error)) from None


def pull(workspace: Workspace, remote: Record, stages: Sequence[str]) -> None:
    """Takes what the remote has. Its options are given in memory, so that no key is copied into a file."""
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    try:
        with Repo(str(workspace.root), config={"remote": {"source": remote}}) as repo:
            targets = [f"{workspace.root / 'dvc.yaml'}:{stage}" for stage in stages]
            repo.pull(targets, remote="source", allow_missing=True, force=True)
    except Exception as error:
        note(f"Could not pull from {public_part(remote)['url']}: {without_credentials(str(error))[:300]}")


def _failure(cause: str) -> RunError:
    return RunError(
        f"The DVC remote failed. Check its address and keys, and run again. {without_credentials(cause)[-600:]}"
    )
