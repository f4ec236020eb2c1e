import asyncio

import pytest
from benchmarks.labelling import compare

from prmflow.annotate.annotation import Models
from prmflow.annotate.methods import annotate_tree
from prmflow.config.annotation import Annotate
from prmflow.problem import Problem
from prmflow.tree import ROOT, Tree
from support.simulated import GOLD, SimulatedPolicy, planted_error

PROBLEM = Problem("A question", GOLD)


def annotated(depth, slip, **params):
    async def run():
        tree = Tree(PROBLEM, await SimulatedPolicy(depth, slip).sample(PROBLEM, ROOT, range(8)))
        return await annotate_tree(tree, Models(SimulatedPolicy(depth, 0)), Annotate(method="adaptive", **params))

    return asyncio.run(run())


@pytest.mark.parametrize(("depth", "slip", "slack"), [(4, 0.2, 0), (150, 0.005, 3)])
def test_the_first_zero_falls_on_the_planted_error(depth, slip, slack):
    annotation = annotated(depth, slip, budget=999, adaptive={"confidence": 0.95})
    values = {label.node: label.value for label in annotation.tree.labels}
    wrong = [each.path for each in annotation.solutions if not each.correct]
    assert len(set(map(planted_error, wrong))) > 1
    for path in wrong:
        first_zero = [values[path[: index + 1]] for index in range(len(path))].index(0)
        assert 0 <= first_zero - planted_error(path) <= slack


def test_a_search_that_the_budget_cuts_short_names_no_error():
    counts = annotated(8, 0.1, budget=2, adaptive={"confidence": 0.99}).counts
    assert (counts["rollouts"], counts["first_errors"], counts["solutions_left_unsure"] > 0) == (2, 0, True)


@pytest.mark.parametrize(("lucky", "least_accuracy"), [(0, 0.8), (0.03, 0.7), (0.1, 0.55)])
def test_on_a_policy_outside_its_assumptions_it_is_cheaper_and_its_labels_are_unbiased(lucky, least_accuracy):
    theirs, ours = asyncio.run(compare("uneven", lucky, solutions=120)).values()
    assert ours["accuracy"] > least_accuracy
    assert ours["tokens_per_error_found"] < theirs["tokens_per_error_found"] / 1.5
    assert abs(ours["label_bias"]) < 0.06
