"""Held-out logs as the evidence: partial step labels, outcomes, and the gate on them."""

import random
import re

import pytest
from sklearn.metrics import roc_auc_score

from prmflow.config.model_stages import EvaluateParams
from prmflow.config.params import RegistryParams
from prmflow.evaluation.calibration import calibrate
from prmflow.evaluation.comparison import ModelScores, choose_metric, paired
from prmflow.evaluation.figures import StepFigures
from prmflow.evaluation.first_errors import measure_steps, word_baseline
from prmflow.evaluation.gate import decide
from prmflow.evaluation.held_out import HeldOut
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.step_metrics import first_error_f1, first_error_threshold, outcome_auc, step_auc
from prmflow.evaluation.tables import results_table, step_findings
from prmflow.model.scores import ScoringConfig
from support.scored_logs import log, scored

LOWEST = ScoringConfig(aggregation="min")


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("prmflow.evaluation.intervals.RESAMPLES", 200)


def outcome_logs(skill, seed, count=60):
    """One log a problem. Every other one fails, which takes `skill` off its first step's score."""
    rng = random.Random(seed)
    return [log(n, [0.5 + rng.random() / 2 - skill * (n % 2), 1.0], outcome=not n % 2) for n in range(count)]


def labelled_logs(count):
    return [log(f"labelled {n}", [0.9, 0.1 if n % 2 else 0.8], labels=[1, 1 - n % 2]) for n in range(count)]


def test_step_auc_takes_each_labelled_step_also_after_an_error_and_no_other():
    solutions = scored(
        log("a", [0.2, 0.99, 0.6, 0.7], labels=[0, None, 1, 0]),
        log("a", [0.2, 0.01, 0.9], labels=[1, None, 1]),
        log("b", [0.0, 0.0], outcome=True),
    )
    expected = roc_auc_score([0, 1, 0, 1, 1], [0.2, 0.6, 0.7, 0.2, 0.9])
    assert step_auc(solutions, LOWEST).value == pytest.approx(expected)
    assert step_auc(solutions, LOWEST).families == 1


def test_a_flagged_step_with_no_label_is_neither_a_hit_nor_a_miss():
    solutions = scored(
        log("found", [0.1, 0.3, 0.9], labels=[None, 0]),
        log("cleared", [0.1, 0.7, 0.1], labels=[None, 1]),
        log("no part", [0.1], outcome=True),
    )
    assert first_error_f1(solutions, LOWEST).value == 1
    assert first_error_threshold(solutions, LOWEST) == pytest.approx(0.5)


@pytest.mark.parametrize(("aggregation", "combine"), [("min", min), ("last", lambda scores: scores[-1])])
def test_outcome_auc_is_that_of_scikit_learn_across_problems(aggregation, combine):
    trees = outcome_logs(0.2, 0)
    logs = [tree.logs[0] for tree in trees]
    expected = roc_auc_score([each.correct for each in logs], [combine(list(map(float, each.path))) for each in logs])
    assert outcome_auc(scored(*trees), ScoringConfig(aggregation=aggregation)).value == pytest.approx(expected)


def test_unread_steps_are_not_vouched_for_and_are_left_out_of_step_auc():
    trees = [log("long", [0.9, 0.1, 0.9], False, [1, 0, 0]), log("short", [0.8, 0.7], True, [1, 1])]
    cut, whole = scored(*trees, context=2), scored(*trees)
    figures = measure_steps(cut, ScoringConfig(), (whole, ScoringConfig()))
    assert (figures.steps, figures.unread_steps, figures.past_context) == (4, 1, 1)
    assert figures.step_auc.value == figures.baseline_step_auc.value == 1 > step_auc(whole, LOWEST).value
    assert (figures.outcome_auc.value, figures.baseline_outcome_auc.value) == (1, 0)
    assert [each.value for each in paired("step_auc", (whole, LOWEST), (cut, LOWEST))] == [1, 1]
    with_remark, without = (
        results_table(steps={"test": figures.model_copy(update={"unread_steps": count})}).text().splitlines()
        for count in (17, 0)
    )
    assert (with_remark[:-1], "17" in with_remark[-1]) == (without, True)


def test_outcomes_alone_give_figures_a_table_and_a_finding():
    trees = outcome_logs(0.5, 0)
    figures = measure_steps(scored(*trees), LOWEST, word_baseline(trees))
    assert (figures.steps, figures.f1, figures.step_auc, figures.passed, figures.failed) == (0, None, None, 30, 30)
    assert StepFigures.from_record(figures.to_record()) == figures
    _, heading, ours, theirs = results_table(steps={"test": figures}).text().splitlines()
    assert re.findall(r"test|\d+", heading) == ["test", "60", "60", "30"]
    assert ours.endswith(figures.outcome_auc.percent())
    assert theirs.endswith(figures.baseline_outcome_auc.percent())
    [finding] = step_findings({"test": figures})
    assert figures.outcome_auc_lead.percent("+") in finding


@pytest.mark.parametrize(
    ("failed", "low", "high"),
    [(["Fine."] * 5, 0.99, 1), (["Oops."] * 2, 0.99, 1), (["Fine."] * 2, 0.4, 0.6)],
)
def test_the_baseline_learns_outcomes_from_length_and_from_words(failed, low, high):
    trees = [log(n, failed if n % 2 else ["Fine."] * 2, outcome=not n % 2) for n in range(60)]
    assert low <= outcome_auc(*word_baseline(trees)).value <= high


def test_the_baseline_learns_outcomes_from_training_and_never_from_the_log_itself():
    judged, training = ([log(f"{own}{n}", [f"word{n:02}"], outcome=not n % 2) for n in range(60)] for own in "ab")
    assert outcome_auc(*word_baseline(judged)).value < 0.65
    assert outcome_auc(*word_baseline(judged, training)).value > 0.95


def test_outcomes_alone_choose_the_aggregation_and_the_threshold():
    part = HeldOut(solutions=scored(*outcome_logs(0.5, 0)))
    scoring = calibrate(part, ScoringConfig(threshold=0.9), EvaluateParams()).scoring
    assert scoring.aggregation == "min"
    assert scoring.threshold == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("skill", "rival_skill", "is_first", "promoted"),
    [
        (0.4, 0, True, True),
        (0.1, 0.1, True, False),
        (0, -0.5, True, False),
        (0.4, 0, False, True),
        (0, 0.4, False, False),
    ],
)
def test_the_gate_on_outcomes(skill, rival_skill, is_first, promoted):
    ours, rival = (ModelScores([], LOWEST, scored(*outcome_logs(*each))) for each in ((skill, 1), (rival_skill, 2)))
    champion, baseline = (None, rival) if is_first else (rival, None)
    decision = decide(ours, champion, "", RegistryParams(metric="outcome_auc"), baseline)
    assert decision.promoted == promoted
    assert decision.figures["problems"] == 60
    assert decision.figures["outcome_auc_to_beat"] == outcome_auc(rival.solutions, LOWEST).value
    assert ("champion" in decision.reason) != is_first


@pytest.mark.parametrize(("reviewed", "promoted"), [(4, True), (30, False)])
def test_the_f1_guard_needs_enough_step_labels_beside_the_outcomes(reviewed, promoted):
    blind = ScoringConfig(aggregation="min", threshold=0.0)
    ours = ModelScores([], blind, scored(*outcome_logs(0.5, 1), *labelled_logs(reviewed)))
    champion = ModelScores([], LOWEST, scored(*outcome_logs(0, 2), *labelled_logs(reviewed)))
    assert decide(ours, champion, "", RegistryParams(metric="outcome_auc")).promoted == promoted


@pytest.mark.parametrize(
    ("chosen", "outcomes", "labelled", "has_samples", "used"),
    [
        ("step_auc", 40, 0, False, "outcome_auc"),
        ("f1", 40, 4, False, "outcome_auc"),
        ("step_auc", 10, 0, False, "outcome_auc"),
        ("step_auc", 90, 30, False, "step_auc"),
        ("step_auc", 0, 0, True, "step_auc"),
        ("outcome_auc", 0, 40, False, "step_auc"),
        ("outcome_auc", 30, 90, True, "outcome_auc"),
        ("outcome_auc", 0, 0, True, "ranking"),
        ("ranking", 40, 40, False, "f1"),
        ("ranking", 0, 0, False, "f1"),
        ("ranking", 40, 0, False, "outcome_auc"),
        ("best_of_n", 40, 40, True, "best_of_n"),
    ],
)
def test_the_gate_uses_the_evidence_that_there_is_and_says_so(chosen, outcomes, labelled, has_samples, used):
    samples = [ProblemSamples("sampled", [])] if has_samples else []
    held_out = HeldOut(samples=samples, labelled=[*outcome_logs(0, 0, outcomes), *labelled_logs(labelled)])
    metric, why = choose_metric(held_out, RegistryParams(metric=chosen))
    assert metric == used
    assert ("registry.metric" in why and chosen in why) == (used != chosen)
