import asyncio
from collections import Counter
from dataclasses import replace

import pytest
from benchmarks.labelling import compare

from prmflow.annotators.annotator import Models
from prmflow.annotators.run import annotate_tree
from prmflow.config.data_stages import AnnotateParams
from prmflow.config.model_stages import TrainParams
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Label, Tree
from prmflow.domains.math.problems import MathDomain
from prmflow.training.objective import get_objective
from prmflow.training.terms import tree_terms
from support.simulated import GOLD, SimulatedPolicy, planted_error, rollout

PROBLEM = Problem("A question", GOLD)


def annotated(depth, error_rate, **params):
    async def run():
        tree = Tree(PROBLEM, await SimulatedPolicy(depth, error_rate).sample(PROBLEM, ROOT, range(8)))
        return await annotate_tree(
            tree, Models(SimulatedPolicy(depth, 0), MathDomain()), AnnotateParams(method="adaptive", **params)
        )

    return asyncio.run(run())


@pytest.mark.parametrize(("depth", "error_rate", "slack"), [(4, 0.2, 0), (150, 0.005, 3)])
def test_the_first_zero_falls_on_the_planted_error(depth, error_rate, slack):
    annotation = annotated(depth, error_rate, budget=999, adaptive={"confidence": 0.95})
    values = {label.node: label.value for label in annotation.tree.labels}
    wrong = [each.path for each in annotation.solutions if not each.correct]
    assert len(set(map(planted_error, wrong))) > 1
    for path in wrong:
        first_zero = [values[path[: index + 1]] for index in range(len(path))].index(0)
        assert 0 <= first_zero - planted_error(path) <= slack


def test_a_label_counts_the_rollouts_that_hold_its_step():
    tree = annotated(4, 0.2, budget=999).tree
    own = [label for label in tree.labels if label.source == "adaptive"]
    holding = [sum(each.path[: len(label.node)] == label.node for each in tree.rollouts) for label in own]
    assert [label.visits for label in own] == holding
    assert 0 < min(holding) < max(holding)


@pytest.mark.parametrize(
    ("params", "weights"),
    [({"loss": "visit_weighted"}, {"a": 4, "ab": 3, "abc": 1, "z": 1}), ({"min_visits": 2}, {"a": 1, "ab": 1, "z": 1})],
)
def test_training_counts_the_rollouts_of_labels_that_were_stored_with_none(params, weights):
    probes = [rollout("a", "d", True), rollout("ab", "e", False), rollout("ab", "f", False)]
    uncounted = [rollout("ab", "c", None), replace(rollout("ab", "c", False), one_step=True)]
    labels = [Label(tuple(node), value, 0, "adaptive") for node, value in {"a": 0.6, "ab": 0, "abc": 0}.items()]
    tree = Tree(PROBLEM, [rollout("", "abc", False), *probes, *uncounted], [*labels, Label(("z",), 1, 0, "people")])
    terms = tree_terms(
        Tree.from_record(tree.to_record()), get_objective(TrainParams(**params)), TrainParams(**params), Counter()
    )
    assert {"".join(term.nodes[0]): term.weight for term in terms} == weights


def test_a_search_that_the_budget_cuts_short_names_no_error():
    counts = annotated(8, 0.1, budget=2, adaptive={"confidence": 0.99}).counts
    assert (counts["rollouts"], counts["first_errors"], counts["solutions_left_unsure"] > 0) == (2, 0, True)


@pytest.mark.parametrize(("lucky", "least_accuracy"), [(0, 0.8), (0.03, 0.7), (0.1, 0.55)])
def test_on_a_policy_outside_its_assumptions_it_is_cheaper_and_its_labels_are_unbiased(lucky, least_accuracy):
    theirs, ours = asyncio.run(compare("uneven", lucky, solutions=120)).values()
    assert ours["accuracy"] > least_accuracy
    assert ours["tokens_per_error_found"] < theirs["tokens_per_error_found"] / 1.5
    assert abs(ours["label_bias"]) < 0.06
