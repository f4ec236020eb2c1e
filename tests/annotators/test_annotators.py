import asyncio
import math
from collections import Counter
from dataclasses import replace

import pytest

from prmflow.annotators.annotator import Models, get_annotator
from prmflow.annotators.run import annotate_tree, select
from prmflow.config.data_stages import AnnotateParams, Select
from prmflow.config.model_stages import TrainParams
from prmflow.config.plugins import ANNOTATORS
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Tree
from prmflow.core.uct import Branch, uct
from prmflow.domains.math.problems import MathDomain
from prmflow.model.scores import ScoringConfig, StepProbabilities
from prmflow.sampling.judge import read_verdict
from prmflow.training.objective import PAIRWISE
from prmflow.training.terms import tree_terms
from support.simulated import GOLD, MISTAKE, Oracle, SimulatedPolicy, planted_error, rollout

PROBLEM = Problem("A question", GOLD)
SOLUTIONS = asyncio.run(SimulatedPolicy(depth=4, error_rate=0.2).sample(PROBLEM, ROOT, range(8)))
ERRORS = {each.path: planted_error(each.path) for each in SOLUTIONS}


def annotate(method, policy=None, helper=None, solutions=SOLUTIONS, problem=PROBLEM, **params):
    helper = helper or Oracle()
    models = Models(policy or SimulatedPolicy(depth=4, error_rate=0), MathDomain(), helper, helper, helper)
    return asyncio.run(
        annotate_tree(Tree(problem, solutions), models, AnnotateParams(method=method, **{"budget": 999} | params))
    )


def values_along(path, labels):
    return [label.value for depth in range(len(path)) for label in labels if label.node == path[: depth + 1]]


class Fixed:
    """A scorer that reads each step's score from the step."""

    async def score(self, question, steps):
        return ScoringConfig().read(StepProbabilities(list(map(float, steps)), []))


@pytest.mark.parametrize("method", ["every_step", "teacher", "judge", "consensus"])
def test_the_first_zero_falls_on_the_planted_error(method):
    labels = annotate(method).tree.labels
    assert len(set(ERRORS.values())) > 2
    for path, error in ERRORS.items():
        after = len(path) - error if method == "every_step" else 1
        assert values_along(path, labels) == ([1] * len(path) if error < 0 else [1] * error + [0] * after)


@pytest.mark.parametrize("method", ANNOTATORS)
@pytest.mark.parametrize("budget", [9, 40])
def test_the_budget_holds_and_all_that_is_sampled_is_kept_and_counted(method, budget):
    policy = SimulatedPolicy(depth=4)
    annotation = annotate(method, policy, budget=budget, rollouts_per_probe=2)
    new = annotation.tree.rollouts[len(SOLUTIONS) :]
    assert len(new) == annotation.counts["rollouts"] <= budget
    assert bool(new) == get_annotator(AnnotateParams(method=method)).needs_rollouts
    assert annotation.counts["tokens"] == policy.tokens
    assert len({(each.start, each.visit, each.one_step) for each in annotation.tree.rollouts}) == len(SOLUTIONS) + len(
        new
    )


def test_every_step_counts_only_its_own_rollouts_and_labels_a_solution_whole_or_not_at_all():
    annotation = annotate("every_step", rollouts_per_probe=3, budget=4 * 3 + 11)
    assert [label.visits for label in annotation.tree.labels] == [3, 3, 3, 3, 1]
    assert (annotation.counts["rollouts"], annotation.counts["solutions_over_budget"]) == (12, 7)


def test_outcome_labels_give_each_step_the_endings_that_followed_it():
    labels = annotate("outcome", solutions=[rollout("", "ab", True), rollout("", "ac", False)]).tree.labels
    assert {"".join(label.node): label.value for label in labels} == {"a": 0.5, "ab": 1, "ac": 0}


@pytest.mark.parametrize(
    ("method", "chosen", "labelled"),
    [("outcome", "auto", True), ("outcome", "mixed", False), ("mcts", "auto", False), ("mcts", "none", True)],
)
def test_the_question_filter(method, chosen, labelled):
    right = [each for each in SOLUTIONS if each.correct]
    assert bool(annotate(method, solutions=right, filter=chosen).tree.labels) == labelled


def test_an_annotator_from_outside_the_package(tmp_path, monkeypatch):
    (tmp_path / "my_annotators.py").write_text(
        "from prmflow import Annotator, Label\n\n"
        "async def first_steps(annotation, params):\n"
        "    node = annotation.solutions[0].path[:1]\n"
        "    drawn = await annotation.roll_out(node, params.options['count'])\n"
        "    return [Label(node, sum(each.correct for each in drawn) / len(drawn), len(drawn), 'mine')]\n\n"
        "FIRST_STEPS = Annotator(first_steps, needs_rollouts=True)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    [label] = annotate("my_annotators:FIRST_STEPS", options={"count": 9}, budget=5).tree.labels
    assert (label.source, label.visits) == ("mine", 5)


def test_uct_is_the_papers_formula():
    child, parent = Branch(("a",), reward=3, visits=4, tries=4), Branch(ROOT, tries=20)
    assert uct(child, parent, 1.5) == pytest.approx(3 / 4 + 1.5 * math.sqrt(math.log(20) / 4))
    assert uct(Branch(("b",)), parent, 1.5) == math.inf


def test_mcts_pairs_prefer_the_sound_sibling_to_the_mistake():
    tree = annotate("mcts", SimulatedPolicy(depth=3, error_rate=0.15), mcts={"iterations": 300}).tree
    pairs = [
        term.nodes
        for term in tree_terms(tree, PAIRWISE, TrainParams(loss="pairwise", pair_gap=0.7, min_visits=2), Counter())
    ]
    assert len(pairs) >= 10
    assert all(better[:-1] == worse[:-1] and MISTAKE not in "".join(better) for better, worse in pairs)
    assert sum(MISTAKE in worse[-1] for _, worse in pairs) >= 2 / 3 * len(pairs)  # The rest were unlucky.

    first_steps = [label for label in tree.labels if len(label.node) == 1]
    assert sum(label.visits for label in first_steps) == 300
    assert MISTAKE not in max(first_steps, key=lambda label: label.visits).node[0]


def test_mcts_keeps_to_its_depth_and_gives_no_value_to_an_unknown_outcome():
    class NeverEnds(SimulatedPolicy):
        async def sample(self, *arguments, one_step):
            drawn = await super().sample(*arguments, one_step=one_step)
            return drawn if one_step else [replace(each, end="cut", correct=None) for each in drawn]

    assert annotate("mcts", NeverEnds(depth=99), mcts={"iterations": 50}).tree.labels == []
    labels = annotate("mcts", SimulatedPolicy(depth=9), mcts={"max_depth": 2}).tree.labels
    assert {len(label.node) for label in labels} == {1, 2}


@pytest.mark.parametrize(("labels", "expected"), [("step", [(1, 1), (2, 1), (3, 0)]), ("outcome", [(4, 0)])])
def test_a_teacher_marks_the_first_step_that_is_over_a_fifth_likely_to_be_wrong(labels, expected):
    solution = rollout("", ["0.99", "0.81", "0.79", "0.99"], True)
    found = annotate("teacher", helper=Fixed(), solutions=[solution], teacher={"labels": labels}).tree.labels
    assert [(len(label.node), label.value) for label in found] == expected


@pytest.mark.parametrize(("second", "expected"), [("0.99", []), ("0.5", [1, 0])])
def test_a_solution_past_a_teachers_context_is_used_only_if_its_error_lies_within(second, expected):
    class Shortsighted(Fixed):
        async def score(self, question, steps):
            return await super().score(question, steps[:2])

    annotation = annotate("teacher", helper=Shortsighted(), solutions=[rollout("", ["0.99", second, "0.1"], False)])
    assert [label.value for label in annotation.tree.labels] == expected
    assert annotation.counts["solutions_past_context"] == 1


def test_consensus_drops_what_the_judge_and_the_rollouts_dispute():
    class AlwaysFirst:
        async def first_error(self, problem, steps):
            return 0

    annotation, agreed = annotate("consensus", helper=AlwaysFirst()), [path for path in ERRORS if ERRORS[path] == 0]
    assert [label.node for label in annotation.tree.labels] == [path[:1] for path in agreed] != []
    assert annotation.counts["solutions_in_dispute"] == len(SOLUTIONS) - len(agreed)


def test_a_judge_needs_no_gold_answer_and_rollouts_do():
    unknown = {"solutions": [replace(each, correct=None) for each in SOLUTIONS], "problem": Problem("A question", "")}
    assert annotate("judge", **unknown).tree.labels == annotate("judge").tree.labels
    assert annotate("every_step", **unknown).counts["rollouts"] == 0


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("Step 1 holds.\nFirst wrong step: 2", 1),
        ("**First wrong step:** None.", -1),
        ("First wrong step: 1? No. The first wrong step is step 3.", 2),
        ("<think>First wrong step: 1</think>I cannot tell.", None),
        ("First wrong step: 4", None),
        ("First wrong step: 0", None),
        ("First wrong step: 2 * 3 = 7", None),
    ],
)
def test_a_judges_reply_is_read_strictly(reply, verdict):
    assert read_verdict(reply, steps=3) == verdict


def test_spans_have_equal_lengths_and_the_search_ends_in_the_one_with_the_error():
    class FromAnywhere:
        async def sample(self, problem, start, visits, one_step):
            return [rollout(start, [" the rest"], MISTAKE not in "".join(start), visit=visit) for visit in visits]

    words = ["word"] * 48
    wrong = " ".join([*words[:20], MISTAKE, *words[21:]])
    solutions = [rollout("", ["other " + " ".join(words[1:])], True), rollout("", [wrong], False)]
    annotation = annotate("omegaprm", FromAnywhere(), solutions=solutions, spans=16)
    path = annotation.tree.rollouts[1].path
    assert ("".join(path), [len(span.split()) for span in path]) == (wrong, [3] * 16)
    assert [value > 0 for value in values_along(path, annotation.tree.labels)][5:7] == [True, False]
    assert annotation.counts["rollouts"] == 4 * 8


def test_active_learning_takes_four_fifths_convincing_wrong_answers_and_then_the_best_of_the_rest():
    pool = [rollout("", [str(score / 100)], correct=score > 50 or score % 2 == 0) for score in range(100)]
    chosen = asyncio.run(select(PROBLEM, pool, Fixed(), Select(method="active", solutions=5), Counter()))
    assert [each.steps[0] for each in chosen] == ["0.49", "0.47", "0.45", "0.43", "0.99"]
    assert len(asyncio.run(select(PROBLEM, pool[50:], Fixed(), Select(method="active", solutions=5), Counter()))) == 5

    picks = [
        asyncio.run(select(Problem(str(n), ""), pool, None, Select(method="uniform"), Counter())) for n in range(100)
    ]
    assert sum(not each.correct for pick in picks for each in pick) / 400 == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize("method", ["omegaprm", "every_step"])
def test_only_the_chosen_solutions_are_probed(method):
    annotation = annotate(method, select={"method": "active", "solutions": 1})
    [chosen] = annotation.solutions
    starts = {each.start for each in annotation.tree.rollouts} - {ROOT}
    assert chosen.correct is False
    assert starts
    assert all(chosen.path[: len(start)] == start for start in starts)
