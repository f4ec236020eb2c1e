"""dvc.lock: the hashes of what each stage last read and wrote."""

from typing import Any

from ruamel.yaml import YAML

from prmflow.pipeline.workspace import Workspace

STAGES = (
    "prepare",
    "generate@train",
    "annotate",
    "train",
    "generate@validation",
    "generate@test",
    "generate@extra",
    "evaluate",
    "search",
)
"""Training comes before the held-out samples, so that a run which cannot train wastes none."""
HEADLINE = "headline"
"""A last stage, which only picks figures. No version records it."""


def locked_stages(workspace: Workspace) -> dict[str, Any]:
    return own_stages(read_lock_file(workspace))


def read_lock_file(workspace: Workspace) -> str:
    return workspace.lock_file.read_text(encoding="utf-8") if workspace.lock_file.exists() else ""


def own_stages(lock_file: str) -> dict[str, Any]:
    """Without those that the user added, which shape no model and may lack `deps`, `outs` or hashes."""
    return {name: stage for name, stage in all_stages(lock_file).items() if name in STAGES}


def all_stages(lock_file: str) -> dict[str, Any]:
    return dict((YAML(typ="safe").load(lock_file) or {}).get("stages", {}))
