"""How well held-out steps of real agent logs are told apart, in a workspace of the `logs` preset.

The logs are split by question into five folds, and each is scored by a head that prmflow trained on the other four:
on their step `labels`, or on their `outcomes` alone. The baselines learn from the labels: `position` from the number
of the step and of its turn, and `words` from the step's words too. `ratio` is the AUC of `labels` over that of `words`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
from sklearn.metrics import roc_auc_score

from prmflow.config.hub import pinned_backbone
from prmflow.config.model_stages import TrainParams
from prmflow.core.files import Record
from prmflow.core.labels import merged, with_outcome_labels
from prmflow.core.problem import Problem
from prmflow.core.steps import context_in
from prmflow.core.tree import Label, Tree
from prmflow.data.collection import collect
from prmflow.domains.domain import get_domain
from prmflow.evaluation.first_errors import out_of_fold
from prmflow.evaluation.intervals import Bootstrap
from prmflow.hardware.devices import resolved
from prmflow.model.encoder import fits
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.fitting import fit_head
from prmflow.training.frozen.head import StoredScorer
from prmflow.training.frozen.training_set import build_examples
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import initial_scoring

FOLDS, POSITIONS = 5, 16


class Step(NamedTuple):
    problem: Problem
    label: Label


def fold_of(problem: Problem) -> int:
    return int(problem.place("held-out fold") * FOLDS)


def trained_scores(trees: Sequence[Tree], steps: Sequence[Step], store: FeatureStore, params: TrainParams) -> Any:
    scores = np.zeros(len(steps))
    for fold in range(FOLDS):
        examples = build_examples([tree for tree in trees if fold_of(tree.problem) != fold], store, params)
        store.fill(examples.parts, "features")
        scorer = StoredScorer(store, fit_head(store, examples, params).head)
        places = [place for place, step in enumerate(steps) if fold_of(step.problem) == fold]
        own = ((steps[place].problem.question, steps[place].label.node) for place in places)
        scores[places] = [each.positive[-1] for each in scorer.probabilities(own)]
    return scores


def baseline_scores(steps: Sequence[Step], texts: Sequence[str], truths: Any) -> Any:
    numbers = [(len(step.label.node) - 1, sum(map(bool, map(context_in, step.label.node)))) for step in steps]
    positions = np.eye(POSITIONS)[np.minimum(numbers, POSITIONS - 1)].reshape(len(steps), -1)
    return np.array(out_of_fold(texts, positions, truths.tolist(), [fold_of(step.problem) for step in steps]))


def auc_by_question(steps: Sequence[Step], truths: Any, scores: Any) -> Bootstrap:
    questions, numbers = np.unique([step.problem.family for step in steps], return_inverse=True)
    return Bootstrap(len(questions), lambda draws: float(roc_auc_score(truths, scores, sample_weight=draws[numbers])))


def benchmark(arguments: argparse.Namespace) -> Record:
    workspace = Workspace(arguments.workspace.resolve())
    params = workspace.params()
    domain, train = get_domain(params), pinned_backbone(params.train)
    logs = collect(params.prepare, domain, domain.prompt(params.policy).splitter).labelled
    trees, store = merged(logs), FeatureStore(workspace.features, train, initial_scoring(params))
    labelled = [Step(tree.problem, label) for tree in trees for label in tree.labels]
    steps = [step for step in labelled if fits(store.encoder, step.problem.question, step.label.node, train.max_length)]

    truths = np.array([step.label.value > 0 for step in steps])
    unlabelled = [with_outcome_labels(Tree(tree.problem, tree.logs)) for tree in trees]
    scores = {
        "position": baseline_scores(steps, [""] * len(steps), truths),
        "words": baseline_scores(steps, [step.label.node[-1] for step in steps], truths),
        "outcomes": trained_scores(unlabelled, steps, store, train),
        "labels": trained_scores(trees, steps, store, train),
    }
    aucs = {name: auc_by_question(steps, truths, own) for name, own in scores.items()}
    figures: Record = {"backbone": train.backbone, "backbone_precision": resolved(train.precision)}
    figures |= {"questions": len(trees), "logs": len(logs), "steps": len(steps), "wrong_steps": int((~truths).sum())}
    figures["steps_past_context"] = len(labelled) - len(steps)
    for name, auc in aucs.items():
        figures |= auc.estimate().named(f"{name}_auc")
    for name in ("labels", "outcomes"):
        figures |= (aucs[name] - aucs["words"]).estimate().named(f"{name}_lead_over_words")
    return figures | {"ratio": aucs["labels"].value / aucs["words"].value}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="Made by `prmflow init DIR --data LOGS`, with step labels.")
    harness.run(parser, benchmark)
