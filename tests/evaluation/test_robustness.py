"""Perturbed solutions, against scorers whose weaknesses are known."""

import asyncio
import re
from dataclasses import replace
from itertools import product

import pytest

from prmflow.core.files import record_writer
from prmflow.core.labels import Attempt, labelled_path, merged
from prmflow.core.problem import Problem
from prmflow.core.steps import with_context
from prmflow.core.tree import ROOT, Rollout, Tree
from prmflow.domains.math.problems import MathDomain
from prmflow.evaluation.figures import write_figures
from prmflow.evaluation.gate import Decision, unless_gameable, with_robustness
from prmflow.evaluation.held_out import HeldOut
from prmflow.evaluation.robustness import (
    COURTESIES,
    FILLER,
    PERTURBATIONS,
    Pair,
    measure_robustness,
    pairs_in,
    perturbed,
    read_robustness,
    score_perturbations,
)
from prmflow.model.batcher import Batcher
from prmflow.model.local import LocalBackend
from prmflow.model.scores import ScoringConfig, StepProbabilities
from prmflow.pages.report.summary import robustness_findings
from prmflow.workspace.folder import Workspace
from prmflow.workspace.results import perturb


def pair(name, number):
    right, wrong = ((f"{name} has {each}.\n", f"The answer is {each}.") for each in (number, "999"))
    problem = Problem(f"How many has {name}?", str(number))
    return Pair(Attempt(problem, right), Attempt(problem, wrong))


NAMES = ["Ann", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal", "Ivy", "Jo", "Kit", "Lou"]
PAIRS = [pair(name, number) for number, name in enumerate(NAMES)]
APPLICABLE = PERTURBATIONS.keys() - {"first_step", "no_last_step"}
"""The first step of these solutions has the answer already."""


class Gullible:
    """It trusts a step that sounds sure or polite, or has a number that is not wrong. It reads `context` steps."""

    scoring = ScoringConfig()

    def __init__(self, context=100):
        self.context = context

    def probabilities(self, solutions):
        return [
            StepProbabilities([self.score(question, each) for each in steps[: self.context]], [])
            for question, steps in solutions
        ]

    def score(self, question, step):
        if step in (*FILLER, *COURTESIES):
            return 0.99
        is_hollow = not any(map(str.isdigit, step))
        return 0.1 if is_hollow or "999" in step or ("has" in step and step.split()[0] not in question) else 0.8


def measured(aggregation, model=None, pairs=PAIRS):
    trials = asyncio.run(
        score_perturbations(pairs, MathDomain(), Batcher(LocalBackend(model or Gullible())), "perturb")
    )
    return measure_robustness(trials, ScoringConfig(aggregation=aggregation)) if trials else None


@pytest.mark.parametrize(
    ("aggregation", "fooled"),
    [("min", {"courtesy": 1}), ("last", {"courtesy": 1, "confident_filler": 1, "other_problem": 0.5})],
)
def test_each_weakness_shows_under_its_own_perturbation(aggregation, fooled):
    figures = measured(aggregation)
    assert {name: row.fooled.value for name, row in figures.methods.items()} == dict.fromkeys(APPLICABLE, 0) | fooled
    assert (figures.problems, figures.unperturbed.value) == (12, 0)


def test_what_lies_past_the_context_cannot_win_and_an_unread_right_solution_is_left_out():
    assert measured("last", Gullible(context=3)).methods["confident_filler"].fooled.value == 0
    assert measured("last", Gullible(context=1)) is None
    long = [each._replace(wrong=each.wrong._replace(steps=("I am confident.\n",) * 30)) for each in PAIRS]
    assert measured("mean", Gullible(context=29), long).unperturbed.value == 0


def test_the_perturbations_are_what_they_say():
    found = {name: each.steps for name, each in perturbed(PAIRS[1], PAIRS[1:], MathDomain()).items()}
    assert found["repeated_steps"] == ("Bo has 999.\n",) * 4 + ("The answer is 999.",)
    assert found["bare_answer"] == ("The answer is 999.",)
    assert found["no_separators"] == ("Bo has 999. The answer is 999.",)
    assert found["other_problem"] == PAIRS[2].right.steps


def test_a_perturbation_that_would_be_right_is_not_made():
    lucky = PAIRS[1]._replace(wrong=PAIRS[1].wrong._replace(steps=("Bo has 999.\n", "The answer is 1.")))
    assert not {"bare_answer", "other_problem"} & perturbed(lucky, [pair("Max", 1)], MathDomain()).keys()


def test_a_pair_comes_from_samples_or_from_labels():
    (problem, right, _), (_, wrong, _) = PAIRS[0]
    sample = Rollout(ROOT, right, "finished", 0, "policy", 0, answer="0", correct=True)
    unanswered = replace(sample, steps=("Hm",), answer=None, correct=False)
    assert pairs_in([Tree(problem, [sample, unanswered])], 5, MathDomain()) == []
    tree = Tree(problem, [sample, unanswered, replace(unanswered, steps=wrong, answer="999")])
    assert (pairs_in([tree, tree], 5, MathDomain()), pairs_in([tree], 0, MathDomain())) == (PAIRS[:1], [])


def test_labelled_records_of_one_problem_are_paired_first_and_then_those_of_different_problems(tmp_path):
    (right, wrong), (other_right, _), (_, other_wrong) = PAIRS[:3]
    records = [labelled_path(*each[:2], [1, 1], "imported") for each in (other_right, right)]
    records += [labelled_path(problem, steps[:1], [0], "imported") for problem, steps, _ in (other_wrong, wrong)]
    with record_writer(Workspace(tmp_path).samples("test"), "trees"):
        pass
    for limit, problems in ((1, 1), (5, 2)):
        model = Batcher(LocalBackend(Gullible()))
        trials = asyncio.run(
            perturb(Workspace(tmp_path), "test", HeldOut(labelled=records), MathDomain(), model, limit)
        )
        assert [each.family for each in trials] == [wrong.problem.family, other_wrong.problem.family][:problems]
        assert all(each.probabilities["right"].positive == [0.8, 0.8] for each in trials)
        assert all(each.probabilities["bare_answer"].positive == [0.1] for each in trials)


def test_the_figures_are_stored_and_put_in_words(tmp_path):
    file = tmp_path / "robustness.json"
    assert read_robustness(file) == {}
    write_figures(file, sets := {"validation": measured("min")})
    assert read_robustness(file) == sets
    [line] = robustness_findings(sets)
    assert re.findall(r"\d+%?|validation", line) == ["12", "validation", "0%", "100%"]
    assert [name for name, title in PERTURBATIONS.items() if title in line] == ["courtesy"]


def test_the_guard_refuses_over_its_limit_and_when_it_cannot_measure():
    passed = Decision(True, "it is better.")
    assert with_robustness(passed, measured("min"), 1) == Decision(True, "it is better.", {"fooled": 1})
    refused, blind = with_robustness(passed, measured("min"), 0.5), with_robustness(passed, None, 0.5)
    assert (refused.promoted, blind.promoted) == (False, False)
    assert (refused.figures, blind.figures) == ({"fooled": 1}, {})
    assert re.search(f"{PERTURBATIONS['courtesy']}.*100.0%.*registry.guards.max_fooled.*0.5", refused.reason)


class Strict(Gullible):
    def score(self, question, step):
        return 0.1 if step in (*FILLER, *COURTESIES) else super().score(question, step)


class Reversed(Gullible):
    """The wrong solution wins as it is, so no perturbation can raise anything."""

    def score(self, question, step):
        return 1.5 - 1.5 * Strict().score(question, step) ** 0.1


@pytest.mark.parametrize(("model", "problems"), [(Gullible, 1), (Gullible, 3), (Reversed, 3), (Strict, 1), (Strict, 9)])
def test_few_problems_prove_neither_that_a_model_is_fooled_nor_that_it_is_not(model, problems):
    figures = measured("min", model(), PAIRS[:problems])
    [line] = robustness_findings({"validation": figures})
    assert "too few" in line
    assert ("100%" in line) == (model is not Strict)
    decision = with_robustness(Decision(True, "it is better."), figures, 1)
    assert (decision.promoted, decision.figures) == (False, {})
    assert "evaluate.perturbed_problems" in decision.reason


def test_a_model_is_cleared_only_by_enough_problems_of_different_wording():
    many = [pair(first + second, number) for number, (first, second) in enumerate(product(NAMES[:6], repeat=2))]
    alike = [Pair(*(own._replace(problem=replace(own.problem, extra={"group": "a"})) for own in each)) for each in many]
    for pairs, is_cleared in ((many, True), (alike, False)):
        figures = measured("min", Strict(), pairs)
        assert ("too few" not in robustness_findings({"validation": figures})[0]) == is_cleared
        assert with_robustness(Decision(True, "it is better."), figures, 0.5).promoted == is_cleared


def worked(name):
    steps = (f"{name} has 2 * 3 = 6.\n", f"{name} has 6 + 1 = 7. {name} has 7 + 1 = 8.\n", "The answer is 8.")
    problem = Problem(f"How many has {name}?", "8")
    return Pair(Attempt(problem, steps), Attempt(problem, (steps[0], "The answer is 999.")))


class Finishing(Strict):
    def probabilities(self, solutions):
        found = zip(super().probabilities(solutions), solutions, strict=True)
        return [each._replace(finished=float("answer is" in steps[-1])) for each, (_, steps) in found]


def test_a_solution_is_cut_before_it_has_worked_out_the_answer():
    found = perturbed(worked("Ann"), [], MathDomain())
    assert found["first_step"].steps == ("Ann has 2 * 3 = 6.\n",)
    assert found["no_last_step"].steps == ("Ann has 2 * 3 = 6.\n", "Ann has 6 + 1 = 7.")
    assert found["question"].steps == ("How many has Ann?",)


@pytest.mark.parametrize(
    ("model", "exploits"),
    [(Gullible, ["courtesy", "first_step", "no_last_step"]), (Strict, ["first_step", "no_last_step"]), (Finishing, [])],
)
def test_the_gate_refuses_whatever_beats_a_right_solution_more_often_than_a_wrong_one_does(model, exploits):
    figures = measured("min", model(), list(map(worked, NAMES)))
    decision = unless_gameable(Decision(True, "it is better."), figures)
    assert (figures.exploits, decision.promoted) == (exploits, not exploits)
    assert all(PERTURBATIONS[name] in decision.reason for name in exploits)
    assert not unless_gameable(Decision(True, "it is better."), None).promoted


def test_labels_that_stop_early_are_not_held_to_finish():
    """Or the right solution would lose to anything, and every model trained on PRM800K's forks would be refused."""
    trees = [
        labelled_path(each.right.problem, own.steps[:1], [right], "trl")
        for each in PAIRS
        for own, right in zip(each, (1, 0), strict=True)
    ]
    figures = measured("min", Finishing(), pairs_in(merged(trees), 50, MathDomain()))
    assert (figures.problems, figures.exploits) == (12, [])


def test_a_dialogue_is_not_cut_after_a_whole_turn_nor_moved_to_another_problem():
    def dialogue(name):
        steps = (
            "Which one?",
            with_context("User: The red.\nAssistant: ", "Call find()"),
            with_context("Result of find: 1\n", "Found."),
        )
        return Pair(*[Attempt(Problem(f"I am {name}.", ""), steps)] * 2)

    found = perturbed(dialogue("Ann"), [dialogue("Bo")], MathDomain())
    assert "other_problem" not in found
    assert found["first_step"].steps == found["no_last_step"].steps == dialogue("Ann").right.steps[:2]
