import asyncio
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from prmflow.annotators.annotator import Annotation, Models
from prmflow.annotators.omegaprm import find_first_errors, priority
from prmflow.annotators.run import annotate_tree
from prmflow.config.data_stages import AnnotateParams
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Tree
from prmflow.domains.math.problems import MathDomain
from support.simulated import MISTAKE, SimulatedPolicy, rollout

PROBLEM = Problem("A question", "7")


def annotate(rollouts, policy, **params):
    params = AnnotateParams(omegaprm={"max_searches": params.pop("max_searches", 100)}, **params)
    annotation = Annotation(Tree(PROBLEM, rollouts), Models(policy, MathDomain()), params)
    first_errors = asyncio.run(find_first_errors(annotation, params))
    annotation.tree.labels = annotation.tree.rollout_labels()
    return SimpleNamespace(tree=annotation.tree, first_errors=first_errors)


def first_samples(policy, count=8):
    rollouts = asyncio.run(policy.sample(PROBLEM, ROOT, range(count)))
    policy.calls.clear()
    return rollouts


@pytest.mark.parametrize(("length", "error"), [(n, error) for n in (2, 3, 8, 13, 16) for error in range(n - 1)])
def test_a_planted_first_error_is_found_within_the_probe_bound(length, error):
    steps = [f"{MISTAKE if index == error else 'Fine'} {index}\n" for index in range(length)]
    policy = SimulatedPolicy(depth=length - 1, error_rate=0)
    result = annotate([rollout("", ["Right\n"], True), rollout("", steps, False)], policy, max_searches=1)

    assert result.first_errors == [tuple(steps[: error + 1])]
    assert len(policy.calls) <= math.ceil(math.log2(length))
    values = {label.node: label.value for label in result.tree.labels}
    assert values[tuple(steps[: error + 1])] == 0
    assert error == 0 or values[tuple(steps[:error])] > 0


def test_errors_are_found_under_a_policy_that_keeps_slipping():
    policy = SimulatedPolicy(depth=8, error_rate=0.1)
    errors = annotate(first_samples(policy), policy, budget=2000, max_searches=50).first_errors
    exact = [MISTAKE in path[-1] and MISTAKE not in "".join(path[:-1]) for path in errors]
    assert len(set(errors)) == 50
    assert sum(exact) >= 47


@pytest.mark.parametrize("budget", [0, 7, 8, 20, 64])
def test_the_budget_is_used_and_never_exceeded(budget):
    policy = SimulatedPolicy(depth=8, error_rate=0.1)
    tree = annotate(first_samples(policy), policy, budget=budget).tree
    assert budget - 8 < len(tree.rollouts) - 8 <= budget
    assert len({(each.start, each.visit) for each in tree.rollouts}) == len(tree.rollouts)


@pytest.mark.parametrize("correct", [True, False])
def test_a_question_with_one_outcome_is_filtered_out(correct):
    policy = SimulatedPolicy()
    tree = Tree(PROBLEM, [rollout("", "ab", correct), rollout("", "cd", correct)])
    result = asyncio.run(annotate_tree(tree, Models(policy, MathDomain()), AnnotateParams()))
    assert (policy.calls, result.tree.labels, len(result.tree.rollouts)) == ([], [], 2)


def test_rollouts_already_through_a_node_count_toward_its_probe():
    policy = SimulatedPolicy(error_rate=0)
    known = [rollout("", "ax", False), rollout("", "ab", True), rollout("", "ac", True)]
    annotate(known, policy, rollouts_per_probe=8)
    assert policy.calls == [(("a",), range(6))]


def test_the_short_wrong_rollout_is_searched_first():
    known = [rollout("", "a", True), rollout("", "b", False, tokens=400), rollout("", "c", False, tokens=40)]
    assert annotate(known, SimulatedPolicy()).first_errors == [("c",), ("b",)]


def test_priority_is_the_papers_q_plus_u():
    expected = 0.5**0.75 * 0.9**0.5 + 0.125 * 3 / 3
    assert priority(0.25, 250, 2, 9) == pytest.approx(expected)


def test_a_cut_rollout_is_unknown_unless_told_otherwise():
    known = [rollout("", "a", True), rollout("", "b", None, end="cut")]
    assert annotate(known, SimulatedPolicy()).first_errors == []
    assert annotate(known, SimulatedPolicy(), cut_rollouts="wrong").first_errors == [("b",)]


def test_a_failed_request_is_no_wrong_rollout_and_its_visit_is_not_drawn_again():
    class Failing(SimulatedPolicy):
        async def sample(self, problem, start, visits, one_step):
            return [rollout(start, "", None, end="cut", tokens=0, visit=visit) for visit in visits]

    tree = Tree(PROBLEM, [rollout("", "a", True, visit=visit) for visit in (0, 2)])
    [drawn] = asyncio.run(
        Annotation(tree, Models(Failing(), MathDomain()), AnnotateParams(cut_rollouts="wrong")).roll_out((), 1)
    )
    assert (drawn.visit, drawn.correct) == (3, None)


def test_a_probe_with_only_cut_rollouts_blames_no_step():
    class AlwaysCut(SimulatedPolicy):
        async def sample(self, *arguments, **options):
            return [replace(each, end="cut", correct=None) for each in await super().sample(*arguments, **options)]

    assert annotate([rollout("", "a", True), rollout("", "bc", False)], AlwaysCut()).first_errors == []
