"""Step labels as the evidence: their metrics, the baseline beside them, and the gate on them."""

import random

import pytest
from sklearn.metrics import roc_auc_score

from prmflow.config.params import RegistryParams
from prmflow.core.labels import labelled_path
from prmflow.data.builtin import builtin_problems
from prmflow.evaluation.comparison import ModelScores
from prmflow.evaluation.first_errors import measure_steps, word_baseline
from prmflow.evaluation.gate import decide
from prmflow.evaluation.held_out import LabelledStep, ScoredSolution
from prmflow.evaluation.step_metrics import first_error_f1, step_auc
from prmflow.model.scores import ScoringConfig, StepProbabilities

PROBLEMS = builtin_problems(300)


def solutions(skill, seed, problems=60):
    """Two steps each. Every other solution's second step is wrong, which takes `skill` off its score."""
    rng, found = random.Random(seed), []
    for number in range(problems):
        error = 1 if number % 2 else -1
        scores = [round(0.3 + 0.7 * rng.random() - skill * (place == error), 1) for place in range(2)]
        steps = {f"{number} {place}": LabelledStep(place, -1 if place == error else 1, "") for place in range(2)}
        found.append(ScoredSolution(f"{number:03}", str(number), StepProbabilities(scores, []), error, steps))
    return found


def model_scores(skill, seed, problems=60):
    return ModelScores([], ScoringConfig(threshold=0.4), solutions(skill, seed, problems))


def labelled(problems, is_wrong, wording):
    return [
        labelled_path(problem, ["First.", wording(number)], [1, float(not is_wrong(number))], "x")
        for number, problem in enumerate(problems)
    ]


def test_step_auc_is_that_of_scikit_learn_also_with_ties():
    own = solutions(0.2, 0)
    truths = [step.rating > 0 for solution in own for step in solution.labelled.values()]
    expected = roc_auc_score(truths, [score for solution in own for score in solution.probabilities.positive])
    figures = step_auc(own, ScoringConfig()).estimate()
    assert figures.low < figures.value == pytest.approx(expected)
    assert figures.value < figures.high
    assert step_auc(own[:1], ScoringConfig()) is first_error_f1(own[:1], ScoringConfig()) is None


def test_the_baseline_finds_a_word_that_gives_the_label_away():
    trees = labelled(PROBLEMS[:60], lambda n: n % 2, lambda n: "Hence it is." if n % 2 else "Thus it is.")
    assert first_error_f1(*word_baseline(trees)).value == 1


def test_the_baseline_knows_positions_and_never_the_labels_that_it_is_judged_on():
    rng = random.Random(0)
    trees = labelled(PROBLEMS[:200], lambda _: rng.random() < 0.5, lambda n: f"word{n}")
    baseline = word_baseline(trees)
    assert step_auc(*baseline).value == pytest.approx(5 / 6, abs=0.06)
    assert first_error_f1(*baseline).value < 0.62


def test_the_baseline_learns_from_the_training_labels_too():
    judged, training = (
        labelled(own, lambda n: n % 2, lambda n: f"word{n}") for own in (PROBLEMS[:30], PROBLEMS[30:60])
    )
    baseline = word_baseline(judged, training)
    figures = measure_steps(*baseline, word_baseline(judged))
    assert figures.baseline_f1.value < 0.8
    assert figures.f1_lead.value == pytest.approx(1 - figures.baseline_f1.value)


@pytest.mark.parametrize("metric", ["f1", "step_auc"])
@pytest.mark.parametrize(
    ("skill", "rival_skill", "is_first", "promoted"),
    [(0.7, 0, True, True), (0.2, 0.2, True, False), (0.7, 0.1, False, True), (0.2, 0.7, False, False)],
)
def test_the_gate_on_steps(metric, skill, rival_skill, is_first, promoted):
    rival = model_scores(rival_skill, 2)
    champion, baseline = (None, rival) if is_first else (rival, None)
    decision = decide(model_scores(skill, 1), champion, "weighted_vote", RegistryParams(metric=metric), baseline)
    assert decision.promoted == promoted
    assert ("champion" in decision.reason) != is_first
    assert decision.figures["lead_low"] < decision.figures[metric] - decision.figures[f"{metric}_to_beat"]


@pytest.mark.parametrize("metric", ["f1", "step_auc"])
def test_a_lead_over_a_baseline_that_is_worse_than_chance_is_not_enough(metric):
    guessing = ModelScores([], ScoringConfig(threshold=0.6), solutions(0, 1, 200))
    decision = decide(guessing, None, "", RegistryParams(metric=metric), model_scores(-0.7, 2, 200))
    assert decision.figures["lead_low"] > 0
    assert not decision.promoted
    assert step_auc(guessing.solutions, guessing.scoring).lower_bound() < 0.5


def test_an_equal_model_rarely_passes(monkeypatch):
    monkeypatch.setattr("prmflow.evaluation.intervals.RESAMPLES", 200)
    rules = RegistryParams(metric="f1", guards={"max_f1_drop": None})
    passed = [
        decide(model_scores(0.3, seed, 30), model_scores(0.3, -seed - 999, 30), "", rules).promoted
        for seed in range(200)
    ]
    assert sum(passed) <= 10


def test_too_few_labels_or_only_one_kind_is_a_refusal():
    rules, sound = RegistryParams(metric="f1"), ModelScores([], ScoringConfig(), solutions(0, 0)[::2])
    few, one_kind = decide(*[model_scores(1, 0, 10)] * 2, "", rules), decide(sound, None, "", rules, sound)
    assert [(each.promoted, each.figures, "registry.min_problems" in each.reason) for each in (few, one_kind)] == [
        (False, {"problems": 10}, True),
        (False, {"problems": 30}, False),
    ]
