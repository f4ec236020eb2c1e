"""From a version to the commit that holds its dvc.lock, which is only made after the run."""

import shlex

from mlflow.entities.model_registry import ModelVersion

from prmflow.inference.pins import LOCK
from prmflow.pipeline.dvc import remote
from prmflow.pipeline.dvc.dependencies import INSTALLED, PROMPTED
from prmflow.pipeline.git import git
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import Registry
from prmflow.registry.lineage import LOCK_BLOB_TAG

LOCK_COMMIT_TAG = "prmflow.lock_commit"


def commit_command(workspace: Workspace, message: str) -> str | None:
    """None if all that describes the run is committed, or there is no Git. The data is for the user to add."""
    own = (workspace.params_file, workspace.lock_file, workspace.splits_lock, workspace.headline)
    paths = [*map(str, (*own, "dvc.yaml", ".dvc/config", LOCK, INSTALLED, PROMPTED)), *remote.pointers(workspace)]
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
