"""Carrying over the samples that earlier releases stored for a plugin's domain, under no prompt."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

from prmflow.config.params import Params
from prmflow.config.plugins import DOMAINS
from prmflow.core.progress import note
from prmflow.sampling.sampler import Sampler, open_journal, policy_identity
from prmflow.workspace.dvc.dependencies import INSTALLED, local_sources
from prmflow.workspace.dvc.internals import has_hash
from prmflow.workspace.dvc.lock_file import last_trees, locked_stages
from prmflow.workspace.folder import Workspace
from prmflow.workspace.needs import sampled_policies


def carry_over_samples(workspace: Workspace, params: Params, sampler: Sampler, output: Path) -> None:
    """If such a release wrote the stage's last `output`, and with today's code, its samples are of today's prompt."""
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
