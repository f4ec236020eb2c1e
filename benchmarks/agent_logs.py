"""How well held-out steps of real agent logs are told apart, in a workspace of the `logs` preset.

The logs are split by question into five folds, and each is scored by a head that prmflow trained on the other four.
`untrained` is the same backbone, whole, asked whether the step is correct: its odds of Yes against No. `position` is a
logistic regression on the number of the step and of its turn. `ratio` is the trained AUC over the better of those two.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM

from prmflow.config.training import Train
from prmflow.core.context import context_in
from prmflow.core.files import Record, digest, write_text
from prmflow.core.problem import Problem
from prmflow.core.progress import Progress
from prmflow.core.tree import Label, Tree
from prmflow.data.collection import collect
from prmflow.data.labels.solutions import merged
from prmflow.domains.loading import get_domain
from prmflow.evaluation.intervals import Bootstrap
from prmflow.inference.hardware import device
from prmflow.inference.pins import pinned_backbone
from prmflow.inference.precision import loading_dtype, resolved, speed_up
from prmflow.inference.source import backbone_source
from prmflow.pipeline.scoring_config import initial_scoring
from prmflow.pipeline.workspace import Workspace
from prmflow.reward.encoder import Encoded, Encoder
from prmflow.reward.pooling import span_means
from prmflow.reward.scores import ScoringConfig
from prmflow.training.frozen.examples import build_examples
from prmflow.training.frozen.prompt import prompt_for
from prmflow.training.frozen.scorer import StoredScorer
from prmflow.training.frozen.selection import fit_head
from prmflow.training.frozen.store import FeatureStore

FOLDS, POSITIONS = 5, 16
QUESTION = "Is the last step correct?"


class Step(NamedTuple):
    problem: Problem
    label: Label
    encoded: Encoded


def fold_of(problem: Problem) -> int:
    return int(problem.place("held-out fold") * FOLDS)


def trained_scores(trees: Sequence[Tree], steps: Sequence[Step], store: FeatureStore, params: Train) -> Any:
    scores = np.zeros(len(steps))
    for fold in range(FOLDS):
        others = [tree for tree in trees if fold_of(tree.problem) != fold]
        head = fit_head(store, build_examples(others, store, params), params).head
        places = [place for place, step in enumerate(steps) if fold_of(step.problem) == fold]
        own = ((steps[place].problem.question, steps[place].label.node) for place in places)
        scores[places] = [each.positive[-1] for each in StoredScorer(store, head).probabilities(own)]
    return scores


@torch.inference_mode()
def untrained_scores(steps: Sequence[Step], store: FeatureStore, params: Train, folder: Path) -> Any:
    """Each question's odds are kept in `folder`, since they take as long as the features."""
    precision = resolved(params.precision)
    model = backbone_source(params).load(AutoModelForCausalLM, dtype=loading_dtype(precision)).to(device()).eval()
    yes, no = (store.tokenizer.encode(word, add_special_tokens=False)[0] for word in ("Yes", "No"))
    odds = (model.lm_head.weight[yes].float() - model.lm_head.weight[no].float())[:, None]
    speed_up(model.base_model, precision)

    def outputs(inputs: Record, positions: torch.Tensor) -> Any:
        return model.base_model(**inputs).last_hidden_state.flatten(0, 1)[positions].float() @ odds

    scores, problems = np.zeros(len(steps)), dict.fromkeys(step.problem.id for step in steps)
    with Progress("ask the untrained backbone", len(problems), "questions") as progress:
        for problem in problems:
            places = [place for place, step in enumerate(steps) if step.problem.id == problem]
            texts = [steps[place].encoded.tokens for place in places]
            if not (file := folder / f"{digest(params.backbone, params.revision, precision, texts)}.json").exists():
                last_tokens = [(tokens, [range(len(tokens) - 1, len(tokens))]) for tokens in texts]
                write_text(file, json.dumps(span_means(model, last_tokens, outputs, 2048)[:, 0].tolist()))
            scores[places] = json.loads(file.read_text())
            progress.advance()
    return scores


def position_scores(steps: Sequence[Step], truths: Any) -> Any:
    numbers = [(len(step.label.node) - 1, sum(map(bool, map(context_in, step.label.node)))) for step in steps]
    features = np.eye(POSITIONS)[np.minimum(numbers, POSITIONS - 1)].reshape(len(steps), -1)
    folds, scores = np.array([fold_of(step.problem) for step in steps]), np.zeros(len(steps))
    for fold in range(FOLDS):
        model = LogisticRegression().fit(features[folds != fold], truths[folds != fold])
        scores[folds == fold] = model.decision_function(features[folds == fold])
    return scores


def auc_by_question(steps: Sequence[Step], truths: Any, scores: Any) -> Bootstrap:
    questions, numbers = np.unique([step.problem.family for step in steps], return_inverse=True)
    return Bootstrap(len(questions), lambda draws: float(roc_auc_score(truths, scores, sample_weight=draws[numbers])))


def benchmark(arguments: argparse.Namespace) -> Record:
    workspace = Workspace(arguments.workspace.resolve())
    params = workspace.params()
    domain, train = get_domain(params), pinned_backbone(params.train)
    logs = collect(params.prepare, domain, domain.prompt(params.policy).splitter).labelled
    trees, store = merged(logs), FeatureStore(workspace.features, train, initial_scoring(params))
    asking = Encoder(store.tokenizer, ScoringConfig(readout="question", prompt=prompt_for(store.tokenizer, QUESTION)))
    labelled = [
        Step(tree.problem, label, encoded)
        for tree in trees
        for label in tree.labels
        for encoded in asking.last_step(tree.problem.question, label.node)
    ]
    # The head reads a step by sentence, which may take a few more tokens.
    steps = [
        step
        for step in labelled
        if max(len(step.encoded.tokens), store.encoder.length(step.problem.question, step.label.node))
        <= train.max_length
    ]

    truths = np.array([step.label.value > 0 for step in steps])
    scores = {
        "untrained": untrained_scores(steps, store, train, workspace.features.with_name("untrained")),
        "position": position_scores(steps, truths),
        "trained": trained_scores(trees, steps, store, train),
    }
    aucs = {name: auc_by_question(steps, truths, own) for name, own in scores.items()}
    figures: Record = {"backbone": train.backbone, "backbone_precision": resolved(train.precision)}
    figures |= {"questions": len(trees), "logs": len(logs), "steps": len(steps), "wrong_steps": int((~truths).sum())}
    figures["steps_past_context"] = len(labelled) - len(steps)
    for name, auc in aucs.items():
        figures |= auc.estimate().named(f"{name}_auc")
    for name in ("untrained", "position"):
        figures |= (aucs["trained"] - aucs[name]).estimate().named(f"lead_over_{name}")
    return figures | {"ratio": aucs["trained"].value / max(aucs["untrained"].value, aucs["position"].value)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="Made by `prmflow init DIR --data LOGS`, with step labels.")
    harness.run(parser, benchmark)
