"""The workspace's DVC remote and cache."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from prmflow.core.errors import RunError, without_credentials
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.pipeline.dvc.internals import contact_remote, pull_from, read_config
from prmflow.pipeline.dvc.repro import DVC, STAGES
from prmflow.pipeline.workspace import Workspace

PUBLIC_OPTIONS = ("url", "endpointurl", "region", "account_name", "projectname")


def default_remote(workspace: Workspace) -> Record:
    """The default remote's options, including keys. Empty if there is none."""
    config = read_config(workspace.root)
    return dict(config["remote"].get(config["core"].get("remote", "").lower(), {}))


def public_part(remote: Record) -> Record:
    return {name: without_credentials(str(remote[name])).partition("?")[0] for name in PUBLIC_OPTIONS if name in remote}


def cache_folder(workspace: Workspace) -> Path:
    return Path(read_config(workspace.root)["cache"].get("dir") or workspace.root / ".dvc/cache").resolve()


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
    try:
        contact_remote(workspace.root)
    except Exception as error:  # Each kind of remote has errors of its own.
        raise _failure(str(error)) from None


def pull(workspace: Workspace, remote: Record, stages: Sequence[str]) -> None:
    """Pulls whatever the remote has of these stages. A failure only prints a note."""
    try:
        pull_from(workspace.root, remote, stages)
    except Exception as error:
        note(f"Could not pull from {public_part(remote)['url']}: {without_credentials(str(error))[:300]}")


def _failure(cause: str) -> RunError:
    return RunError(
        f"The DVC remote failed. Check its address and keys, and run again. {without_credentials(cause)[-600:]}"
    )
