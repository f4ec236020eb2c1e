import random
import re
from dataclasses import replace

import pytest

from prmflow.config.params import Guards, RegistryParams
from prmflow.evaluation.comparison import ModelScores
from prmflow.evaluation.gate import Decision, decide, with_latency
from prmflow.evaluation.held_out import LabelledStep, ScoredSolution
from prmflow.evaluation.samples import ProblemSamples, Sample
from prmflow.model.scores import ScoringConfig, StepProbabilities


def problem(*samples, name):
    """Each sample is its vote and its score. Vote 0 is the right answer."""
    return ProblemSamples(name, [Sample(vote, vote == 0, 10, [score]) for vote, score in samples])


def model_scores(skill, seed, problems=60):
    """Scores of one fixed set of samples, by a model that adds `skill` to the right ones."""
    truth, noise = random.Random(0), random.Random(seed)
    votes = [[truth.choice([0, 0, 1, 2, 3]) for _ in range(8)] for _ in range(problems)]
    scored = [[(vote, (noise.random() + skill * (vote == 0)) / 2) for vote in row] for row in votes]
    return ModelScores([problem(*row, name=str(number)) for number, row in enumerate(scored)], ScoringConfig())


def finding_errors(model, found):
    """Ten solutions with an error, of which it finds `found`, and ten sound ones that it clears."""
    readings = [(0.1, 0)] * found + [(0.9, 0)] * (10 - found) + [(0.9, -1)] * 10
    solutions = [
        ScoredSolution(
            str(number),
            str(number),
            StepProbabilities([score], []),
            error,
            {str(number): LabelledStep(0, -1 if error == 0 else 1, "")},
        )
        for number, (score, error) in enumerate(readings)
    ]
    return replace(model, solutions=solutions)


@pytest.mark.parametrize(
    ("skill", "earlier_lead", "earlier_bound", "promoted"),
    [
        pytest.param(0.28, 0.08, -0.01, False, id="it is as the others that tied, so the champion was unlucky"),
        pytest.param(0.28, -0.02, -0.08, True, id="it leads the others that tied"),
        pytest.param(0.6, 0.05, -0.01, True, id="it leads the champion beyond any luck"),
        pytest.param(0.28, -0.3, -0.4, True, id="the others were worse, and had no chance"),
        pytest.param(0.28, 0.1, 0.03, True, id="the others were better, and a guard refused them"),
    ],
)
def test_a_narrow_lead_counts_for_less_after_many_tries(skill, earlier_lead, earlier_bound, promoted):
    models = model_scores(skill, seed=1), model_scores(0.2, seed=2)
    earlier = [{"ranking": 0.7 + earlier_lead, "ranking_to_beat": 0.7, "lead_low": earlier_bound}] * 20
    assert decide(*models, "weighted_vote", RegistryParams(), earlier=[{"problems": 3}]).promoted
    assert decide(*models, "weighted_vote", RegistryParams(), earlier=earlier).promoted == promoted


@pytest.mark.parametrize(
    ("skill", "champion_skill", "promoted"),
    [(0.4, None, True), (0, None, False), (0.6, 0.2, True), (0.4, 0.4, False), (0.3, 0.6, False)],
)
def test_the_gate(skill, champion_skill, promoted):
    champion = None if champion_skill is None else model_scores(champion_skill, seed=2)
    decision = decide(model_scores(skill, seed=1), champion, "weighted_vote", RegistryParams())
    assert decision.promoted == promoted
    assert (decision.figures["ranking_to_beat"] == 0.5) == (champion is None)
    assert all(f"{decision.figures[name]:.1%}" in decision.reason for name in ("ranking", "ranking_to_beat"))


def test_a_model_with_no_skill_rarely_passes():
    passed = [
        decide(model_scores(0, seed, 20), None, "best_of_n", RegistryParams(min_problems=15)).promoted
        for seed in range(200)
    ]
    assert sum(passed) <= 10


def test_too_few_problems_is_a_refusal():
    decision = decide(model_scores(1, seed=1, problems=10), None, "weighted_vote", RegistryParams())
    assert not decision.promoted
    assert "registry.min_problems" in decision.reason


def test_a_model_that_ranks_well_but_picks_worse_than_majority_is_refused():
    problems = [problem(*[(0, 0.5)] * 4, (1, 0.9), (2, 0.1), (3, 0.1), (4, 0.1), name=str(n)) for n in range(40)]
    decision = decide(ModelScores(problems, ScoringConfig()), None, "best_of_n", RegistryParams())
    assert decision.figures["ranking"] == 0.75
    assert not decision.promoted
    assert decision.figures["picker_gain_high"] < 0 < decision.figures["lead_low"]
    assert "best_of_n" in decision.reason


@pytest.mark.parametrize(
    ("skill", "settings", "promoted"),
    [
        (0.4, {"margin": -0.1}, True),
        (0.1, {"margin": -0.1}, False),
        (0.7, {}, True),
        (0.7, {"margin": 0.2}, False),
        (1.0, {"metric": "best_of_n"}, True),
        (0.4, {"metric": "best_of_n"}, False),
    ],
)
def test_metric_and_margin(skill, settings, promoted):
    decision = decide(model_scores(skill, 1, 200), model_scores(0.4, 2, 200), "best_of_n", RegistryParams(**settings))
    assert decision.promoted == promoted
    assert settings.get("metric", "ranking") in decision.figures


def test_a_first_model_must_beat_chance_whatever_the_metric_and_margin():
    settings = RegistryParams(metric="weighted_vote", margin=-0.5)
    assert not decide(model_scores(0, 1), None, "weighted_vote", settings).promoted


@pytest.mark.parametrize(
    ("found", "guards", "objection"),
    [
        (8, {}, None),
        (5, {}, "66.7%.*88.9%"),
        (5, {"max_f1_drop": None}, None),
        (8, {"min_f1": 0.9}, "88.9%.*registry.guards.min_f1"),
    ],
)
def test_the_first_error_guards(found, guards, objection):
    ours, theirs = finding_errors(model_scores(0.9, 1), found), finding_errors(model_scores(0.2, 2), 8)
    decision = decide(ours, theirs, "best_of_n", RegistryParams(guards=guards))
    assert decision.promoted == (objection is None)
    assert decision.figures["lead_low"] > 0
    assert re.search(objection or "", decision.reason)


def test_a_guard_that_was_asked_for_and_cannot_be_measured_refuses():
    decision = decide(model_scores(0.9, 1), None, "best_of_n", RegistryParams(guards={"min_f1": 0.1}))
    assert (decision.promoted, "f1" in decision.figures) == (False, False)
    assert "registry.guards.labels" in decision.reason


def test_the_latency_guard():
    decisions = [with_latency(Decision(True, "good."), ms, 50) for ms in (40, 60)]
    assert [(each.promoted, each.figures["latency_ms"]) for each in decisions] == [(True, 40), (False, 60)]


@pytest.mark.parametrize(("solutions", "promoted"), [(slice(None), True), (slice(9, 11), False)])
def test_two_labelled_problems_do_not_pass_an_f1_guard(solutions, promoted):
    model = finding_errors(model_scores(1, 0), 10)
    model = replace(model, solutions=model.solutions[solutions])
    rules = RegistryParams(guards=Guards(labels="guard.jsonl", min_f1=0.9))
    assert decide(model, None, "weighted_vote", rules).promoted == promoted
