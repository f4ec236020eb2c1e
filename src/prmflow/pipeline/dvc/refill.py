"""Refilling the journal of samples from a stage's last output, so that a fresh clone pays only for what is new."""

from pathlib import Path

from prmflow.pipeline.dvc.last_output import last_trees
from prmflow.pipeline.workspace import Workspace
from prmflow.rollout.journal import Journal


def refill_journal(journal: Journal, workspace: Workspace, output: Path) -> None:
    for tree in last_trees(workspace, output):
        journal.add(tree.problem, tree.rollouts)
