"""The chain loss: what each kind of evidence says, its likelihood, and what it learns from outcomes alone."""

from collections import Counter

import pytest
import torch

from prmflow.config.model_stages import TrainParams
from prmflow.core.labels import whole_solution, with_outcome_labels
from prmflow.core.problem import Problem
from prmflow.core.tree import LOG, REVIEW, TEACHER_OUTCOME, Label, Tree
from prmflow.data.builtin import builtin_problems
from prmflow.model.encoder import Encoder
from prmflow.model.packing import marked_logits
from prmflow.model.scores import ScoringConfig
from prmflow.training import examples as fine_tuned
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.fitting import fit_head
from prmflow.training.frozen.head import StoredScorer
from prmflow.training.frozen.training_set import build_examples
from prmflow.training.objective import CHAIN
from prmflow.training.terms import tree_terms
from support.labelled import labelled_trees
from support.simulated import planted_error, rollout
from support.tiny import tiny_classifier, tiny_language_model

WHY = Problem("Why?", "")


def logs(passed=(), failed=(), labels=()):
    own = [whole_solution(steps, LOG, steps in passed) for steps in (*passed, *failed)]
    return with_outcome_labels(Tree(WHY, own, labels))


def label(steps, value, source=LOG):
    return Label(tuple(steps), value, 0, source)


def sampled(*rollouts):
    tree = Tree(WHY, rollouts)
    return Tree(WHY, rollouts, tree.rollout_labels())


def said(tree, **settings):
    """Each term as the last steps of its nodes, with its target and weight. Each character is a step."""
    terms = tree_terms(tree, CHAIN, TrainParams(loss="chain", **settings), Counter())
    return sorted(("".join(node[-1] for node in term.nodes), term.target, term.weight) for term in terms)


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        (logs(failed=["abc"]), [("abc", 0, 1)]),
        (logs(["ab"], ["acd"]), [("a", 1, 1), ("b", 1, 1), ("cd", 0, 1)]),
        (logs(failed=["abc"], labels=[label("ab", 1, REVIEW)]), [("ac", 0, 1), ("b", 1, 8)]),
        (logs(failed=["abc"], labels=[label("ab", 0)]), [("b", 0, 1)]),
        (logs(["abc"], labels=[label("a", 1)]), [("a", 1, 1), ("b", 1, 1), ("c", 1, 1)]),
        (logs(["abc"], labels=[label("ab", 0)]), [("b", 0, 1)]),
        (Tree(WHY, labels=[label("ab", 0, TEACHER_OUTCOME)]), [("ab", 0, 1)]),
        (Tree(WHY, labels=logs(failed=["abc"]).labels[1:]), []),
        (
            sampled(rollout("", "abc", False), rollout("a", "x", True), rollout("ab", "y", False)),
            [("a", 1, 1), ("b", 0, 1), ("x", 1, 1)],
        ),
    ],
    ids=[
        "a failure blames no step by itself",
        "a pass clears the steps that they share",
        "a review clears one step",
        "a known error explains the failure",
        "a pass covers the unlabelled steps",
        "a pass after an error does not",
        "a teacher's outcome",
        "a step that was settled elsewhere",
        "probes narrow it down",
    ],
)
def test_what_the_evidence_says(tree, expected):
    assert said(tree) == said(tree, stop_at_first_error=True) == expected


@pytest.mark.parametrize("branching", [True, False])
@pytest.mark.parametrize("scoring", [ScoringConfig(by_sentence=True), ScoringConfig("last_expression")])
def test_fine_tuning_minimises_the_likelihood_of_the_product(tokenizer, scoring, branching):
    passed, failed = ("1 + 1 = 2.", "So 2. Then 2 * 2 = 4."), ("1 + 1 = 2.", "So 3. Then 3 * 2 = 6.", "6 - 1 = 5")
    network, encoder = tiny_classifier().eval(), Encoder(tokenizer, scoring)
    params = TrainParams(loss="chain", view=scoring.view, micro_batch_tokens=8)
    examples = fine_tuned.build_examples([logs([passed], [failed])], encoder, params, branching)

    def chance(steps, first):
        parts = (part for depth in range(first, len(steps)) for part in encoder.last_step("Why?", steps[: depth + 1]))
        return torch.stack([network(torch.tensor([part.tokens])).logits[0, -1, 0] for part in parts]).sigmoid().prod()

    [bundles] = examples.problems
    loss = sum(examples.loss_of(*marked_logits(network, rows, branching)) for rows in bundles)
    assert loss.item() == pytest.approx(-(chance(passed, 0).log() + (1 - chance(failed, 1)).log()).item(), rel=1e-4)
    assert examples.weight_of(bundles) == 3


def test_from_outcomes_alone_it_finds_first_errors_and_the_outcome_on_every_step_does_not(tmp_path, tokenizer):
    tiny_language_model(hidden_size=128, initializer_range=0.02).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    trees, found = labelled_trees(builtin_problems(150)), {}
    # One log of each problem, so that no shared beginning tells which step it was.
    own = [
        Tree(tree.problem, [whole_solution(each.path, LOG, each.correct)])
        for tree in trees[:120]
        for each in tree.rollouts[:1]
    ]
    unseen = [
        (tree.problem.question, each.path)
        for tree in trees[120:]
        for each in tree.rollouts
        if planted_error(each.path) > 0
    ]
    for loss in ("chain", "soft"):
        params = TrainParams(
            backbone=str(tmp_path), mode="frozen", precision="fp32", loss=loss, frozen={"depths": [0.5]}
        )
        store = FeatureStore(tmp_path / "features", params, ScoringConfig())
        fitted = fit_head(store, build_examples(map(with_outcome_labels, own), store, params), params)
        named = (
            fitted.scoring.read(each).first_error for each in StoredScorer(store, fitted.head).probabilities(unseen)
        )
        found[loss] = sum(each == planted_error(steps) for each, (_, steps) in zip(named, unseen, strict=True)) / len(
            unseen
        )
    assert found["chain"] > max(0.9, found["soft"])
