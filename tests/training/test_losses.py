import math
from collections import Counter

import pytest
import torch

from prmflow import InputError
from prmflow.config.model_stages import TrainParams
from prmflow.core.problem import Problem
from prmflow.core.tree import Label, Tree
from prmflow.model.encoder import Encoder
from prmflow.model.scores import ScoringConfig
from prmflow.training import objective
from prmflow.training.examples import build_examples, sft_examples
from prmflow.training.objective import get_objective
from prmflow.training.terms import tree_terms
from support.simulated import rollout

PROBLEM = Problem("Why?", "1", {"solution": "One.\nTwo."})
TREE = Tree(
    PROBLEM,
    [rollout("", "ad", True), rollout("", "ce", False)],
    [
        Label(("a",), 0.8, 5, "rollouts"),
        Label(("b",), 0.1, 10, "rollouts"),
        Label(("c",), 0, 1, "rollouts"),
        Label(("a", "d"), 1, 0, "people", neutral=True),
        Label(("c", "e"), 0, 0, "people"),
    ],
)


def terms(**params):
    found = tree_terms(TREE, get_objective(TrainParams(**params)), TrainParams(**params), Counter())
    return {" ".join(map("".join, term.nodes)): pytest.approx(term[1:]) for term in found}


@pytest.mark.parametrize(
    ("params", "targets"),
    [
        ({"loss": "soft"}, {"a": 0.8, "b": 0.1, "c": 0, "ad": 1, "ce": 0}),
        ({"loss": "hard", "neutral": "negative"}, {"a": 1, "b": 1, "c": 0, "ad": 0, "ce": 0}),
        ({"loss": "three_class", "neutral": "negative"}, {"a": 2, "b": 2, "c": 0, "ad": 1, "ce": 0}),
        ({"loss": "outcome"}, {"ad": 1, "ce": 0}),
        ({"loss": "pairwise"}, {"a b": 1, "a c": 1, "b c": 1}),
        ({"loss": "pairwise", "pair_target": "soft"}, {"a b": 0.85, "a c": 1, "b c": 1}),
        ({"loss": "pairwise", "pair_gap": 0.7}, {"a c": 1}),
        ({"stop_at_first_error": True}, {"a": 0.8, "b": 0.1, "c": 0, "ad": 1}),
        ({"stop_at_first_error": True, "min_visits": 2}, {"a": 0.8, "b": 0.1, "ad": 1, "ce": 0}),
    ],
)
def test_what_each_loss_makes_of_one_tree(params, targets):
    assert terms(**params) == {nodes: (target, 1) for nodes, target in targets.items()}


def test_visits_weigh_counted_labels_and_a_given_label_weighs_one():
    assert terms(loss="visit_weighted") == {"a": (0.8, 5), "b": (0.1, 10), "c": (0, 1), "ad": (1, 1), "ce": (0, 1)}


@pytest.mark.parametrize(
    ("loss", "odds", "target", "expected"),
    [
        (objective.binary, [[3]], 0.25, -0.25 * math.log(3 / 4) - 0.75 * math.log(1 / 4)),
        (objective.bradley_terry, [[6], [2]], 0.85, -0.85 * math.log(3 / 4) - 0.15 * math.log(1 / 4)),
        (objective.categorical, [[1, 2, 5]], 1, -math.log(2 / 8)),
    ],
)
def test_a_worked_example_of_each_formula(loss, odds, target, expected):
    assert loss(torch.tensor([odds]).log(), torch.tensor([float(target)])).tolist() == pytest.approx([expected])


@pytest.mark.parametrize("branching", [True, False])
def test_a_pair_stays_in_one_pass_however_small_the_rows(tokenizer, branching):
    labels = [Label((*"x" * depth, step), value, 1, "") for depth in range(4) for step, value in (("x", 1), ("y", 0))]
    params = TrainParams(loss="pairwise", micro_batch_tokens=2)
    examples = build_examples([Tree(PROBLEM, labels=labels)], Encoder(tokenizer, ScoringConfig()), params, branching)
    marks = [sorted(number for row in rows for number in row.marks[:, 1]) for rows in examples.problems[0]]
    assert (sorted(marks), examples.counts["pairs"]) == ([[0, 1], [2, 3], [4, 5], [6, 7]], 4)


def test_no_pair_is_explained(tokenizer):
    with pytest.raises(InputError, match=r"train\.pair_gap \(0\.9\)"):
        build_examples([TREE], Encoder(tokenizer, ScoringConfig()), TrainParams(loss="pairwise", pair_gap=0.9), True)


def test_an_outcome_model_learns_at_every_token_of_a_solution(tokenizer):
    examples = build_examples([TREE], Encoder(tokenizer, ScoringConfig()), TrainParams(loss="outcome"), True)
    [[[row]]] = examples.problems
    taught = dict.fromkeys((0, 1), "")
    for place, number in row.marks:
        taught[examples.targets[number]] += tokenizer.decode([row.tokens[place]])
    assert (taught, sum(examples.weights)) == ({1: "a\nd\n", 0: "c\ne\n"}, 2)


def test_tuning_predicts_each_token_of_the_worked_solution_and_none_of_the_question(tokenizer):
    examples = sft_examples(
        [TREE, TREE, Tree(Problem("None?", "1"))], Encoder(tokenizer, ScoringConfig()), TrainParams(), False
    )
    [[[row]]] = examples.problems
    assert tokenizer.decode([int(each) for each in examples.targets]) == "One.\nTwo.\n"
    assert [row.tokens[place + 1] for place, _ in row.marks] == list(examples.targets)
