"""How much F1 a saved threshold loses on a source of labels that the head never saw, in a `verifier` workspace.

Each source is left out of training in turn. `weighed` is prmflow's way. `with_mutants` lets mutants set the threshold
too, and `pooled` also treats all labels as one source.
`best_f1` is at the threshold that is best for the source that was left out, which no user could know.
"""

import argparse
import asyncio
from dataclasses import replace
from pathlib import Path

import harness
import torch

from prmflow.core.files import Record
from prmflow.core.tree import Tree
from prmflow.evaluation.scoring import score_solutions
from prmflow.evaluation.step_metrics import first_error_f1, first_error_threshold, step_auc
from prmflow.inference.pins import pinned_backbone
from prmflow.pipeline.workspace import Workspace
from prmflow.reward.backends.local import LocalBackend
from prmflow.reward.batcher import UNMERGED, Batcher
from prmflow.reward.scores import ScoringConfig
from prmflow.training.frozen.examples import build_examples
from prmflow.training.frozen.scorer import StoredScorer
from prmflow.training.frozen.selection import FittedHead, fit_head
from prmflow.training.frozen.store import FeatureStore


def measure(fitted: FittedHead, store: FeatureStore, trees: list[Tree]) -> Record:
    """A source with no sound solution has no F1."""
    scorer = Batcher(LocalBackend(StoredScorer(store, fitted.head)), batch_size=UNMERGED)
    scored = asyncio.run(score_solutions(trees, scorer, "score the source"))
    best = replace(fitted.scoring, threshold=first_error_threshold(scored, fitted.scoring) or fitted.scoring.threshold)
    metrics = {
        "f1": first_error_f1(scored, fitted.scoring),
        "best_f1": first_error_f1(scored, best),
        "step_auc": step_auc(scored, fitted.scoring),
    }
    return {name: round(metric.value, 3) for name, metric in metrics.items() if metric}


def compare(arguments: argparse.Namespace) -> Record:
    workspace, figures = Workspace(arguments.workspace), {}
    with workspace.locked():
        params, scoring = pinned_backbone(workspace.params().train), ScoringConfig.load(workspace.model)
        store, trees = FeatureStore(workspace.features, params, scoring), list(workspace.training_trees())
        store.readouts = [str(scoring.readout)]
        for source in sorted({tree.source for tree in trees if tree.labels}):
            weighed = build_examples((tree for tree in trees if tree.source != source), store.encoder, params)
            with_mutants = replace(weighed, solutions=[each._replace(is_synthetic=False) for each in weighed.solutions])
            pooled = replace(with_mutants, sources=torch.zeros_like(weighed.sources))
            variants = {"weighed": weighed, "with_mutants": with_mutants, "pooled": pooled}
            left_out = [tree for tree in trees if tree.source == source]
            figures[source] = {
                name: measure(fit_head(store, examples, params), store, left_out) for name, examples in variants.items()
            }
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="Made by `prmflow init DIR --preset verifier`, and run.")
    harness.run(parser, compare)
