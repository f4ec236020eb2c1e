"""Bringing what an earlier release left in a workspace up to date, so that nothing is sampled or trained again.

In format 1 the train stage wrote outputs/model, which the evaluate stage does now. The weights are renamed wherever DVC
has recorded them, so that nothing is trained again. Up to format 2, every file of figures was one of DVC's metrics.
"""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from prmflow.config.document import write_document
from prmflow.config.params import Params
from prmflow.config.plugins import DOMAINS, INSTALLED, local_sources
from prmflow.core.files import copy_folder
from prmflow.core.progress import note
from prmflow.sampling.sampler import Sampler, open_journal, policy_identity
from prmflow.workspace.dvc.internals import has_hash
from prmflow.workspace.dvc.lock_file import HEADLINE, STAGES, all_stages, last_trees, locked_stages, read_lock_file
from prmflow.workspace.folder import Workspace
from prmflow.workspace.needs import sampled_policies

SPLITTER = ("policy.steps", "policy.step_pattern")
"""Saved with the model. One that has no splitter splits by lines, so with that rule it need not be trained again."""

MODEL, WEIGHTS = "outputs/model", "outputs/weights"


def migrate_pipeline(stages: dict[str, Any]) -> None:
    """Takes out of a dvc.yaml's stages what no longer holds. What they lack then comes from the template."""
    if {"train", "evaluate"} <= stages.keys() and MODEL in stages["train"].get("outs", []):
        stages["train"]["outs"].remove(MODEL)
        if MODEL in stages["evaluate"]["deps"]:
            stages["evaluate"]["deps"].remove(MODEL)
    if HEADLINE not in stages:  # dvc.lock does not tell metrics from other outputs, so no stage becomes stale.
        for name in stages.keys() & {each.partition("@")[0] for each in STAGES}:
            stages[name].setdefault("outs", []).extend(stages[name].pop("metrics", []))


def migrate_locked(stages: dict[str, Any]) -> bool:
    """Changes the stages of a dvc.lock, and says whether they needed it."""
    if not (model := next((out for out in stages.get("train", {}).get("outs", []) if out["path"] == MODEL), None)):
        return False
    if "evaluate" in stages:
        # Until that stage has run again, a checkout brings back the model as it was.
        stages["evaluate"]["outs"].append(dict(model))
        for dep in stages["evaluate"]["deps"]:
            dep["path"] = WEIGHTS if dep["path"] == MODEL else dep["path"]
    model["path"] = WEIGHTS
    return True


def migrate_results(workspace: Workspace) -> None:
    text = read_lock_file(workspace)  # Every call of DVC comes through here, so only an old file is parsed.
    if MODEL in text and WEIGHTS not in text and migrate_locked(stages := all_stages(text)):
        if workspace.model.exists():
            copy_folder(workspace.model, workspace.weights)
        write_document(workspace.lock_file, {"schema": "2.0", "stages": stages})


def carry_over_samples(workspace: Workspace, params: Params, sampler: Sampler, output: Path) -> None:
    """Earlier releases did not key a plugin's samples by its prompt. If its code is as it was, they are of today's."""
    if params.domain in DOMAINS:
        return
    trees = (tree for tree in last_trees(workspace, output) if tree.rollouts)
    unkeyed = policy_identity(params.policy, params.domain)
    if (first := next(trees, None)) is None or all(each.policy != unkeyed for each in first.rollouts):
        return
    if not _has_same_code(workspace, params.domain, output):
        note(f"{params.domain} may have changed since an earlier release stored its samples, so they are not reused.")
        return
    for policy in sampled_policies(params):
        open_journal(workspace.journals, policy, sampler.domain).adopt_unkeyed(sampler.prompt.answer)
    for tree in chain([first], trees):
        own = (replace(each, policy=sampler.journal.policy) for each in tree.rollouts if each.policy == unkeyed)
        sampler.journal.add(tree.problem, own)


def _has_same_code(workspace: Workspace, plugin: str, output: Path) -> bool:
    root = workspace.root
    read = {
        root / dependency["path"]: dependency.get("md5", "")
        for stage in locked_stages(workspace).values()
        if any(root / out["path"] == output for out in stage.get("outs", []))
        for dependency in stage.get("deps", [])
    }
    files = local_sources(root, plugin) or [root / INSTALLED]
    return all(file in read and file.is_file() and has_hash(file, read[file]) for file in files)
