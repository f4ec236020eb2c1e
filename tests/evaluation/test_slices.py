"""Results by the values of a column, and the guard on them."""

import random
import re

import pytest
from mlflow.utils.validation import _validate_metric_name

from prmflow.config.params import Params, RegistryParams
from prmflow.core.files import read_json
from prmflow.core.problem import SPLITS, Problem, write_problems
from prmflow.evaluation.comparison import ModelScores
from prmflow.evaluation.figures import StepFigures, flatten, read_slices, write_figures
from prmflow.evaluation.gate import check_slices, decide
from prmflow.evaluation.held_out import labelled_solutions, with_scores
from prmflow.evaluation.intervals import ENOUGH_TO_TELL
from prmflow.evaluation.samples import ProblemSamples, Sample
from prmflow.evaluation.slices import MAX_SLICES, NO_VALUE, OTHERS, cells, slice_answers, slice_steps, slices_of
from prmflow.model.scores import ScoringConfig
from prmflow.workspace.folder import Workspace
from prmflow.workspace.preflight import missing_slices
from support.labelled import saved
from support.scored_logs import Literal, log

SCORING = ScoringConfig()


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("prmflow.evaluation.intervals.RESAMPLES", 100)


def scored(trees):
    solutions = labelled_solutions(trees)
    return list(map(with_scores, solutions, Literal().probabilities([("", each.steps) for each in solutions])))


def on_logs(skills, seed, each=40):
    """A model's scores on `each` logs of each topic. Its skill there is added to the score of a log that passed."""
    rng, trees = random.Random(seed), []
    for topic, skill in skills.items():
        for n in range(each):
            trees.append(log(f"{topic} {n}", [(rng.random() + skill * (n % 2)) / 2], bool(n % 2), [n % 2], topic=topic))
    return ModelScores([], SCORING, scored(trees))


def on_samples(skills, seed, each=40):
    rng, problems = random.Random(seed), []
    for topic, skill in skills.items():
        for n in range(each):
            own = [Sample(vote, not vote, 1, [(rng.random() + skill * (not vote)) / 2]) for vote in (0, 1, 1, 0)]
            problems.append(ProblemSamples(f"{topic} {n}", own, columns={"topic": topic}))
    return ModelScores(problems, SCORING)


MODELS = [("ranking", on_samples), ("outcome_auc", on_logs), ("step_auc", on_logs)]


def test_two_logs_of_one_question_fall_into_their_own_slices():
    def both_kinds(n, agent, passed, failed):
        return [log(n, [passed], True, agent_name=agent), log(n, [failed], False, agent_name=agent)]

    trees = [tree for n in range(6) for own in (("a", 0.9, 0.1), ("b", 0.2, 0.8)) for tree in both_kinds(n, *own)]
    model = scored([*trees, *both_kinds(0, "rare", 0.9, 0.1), log(1, [0.5], True)]), SCORING
    a, b, none, rare = slice_steps(model, model, ["Agent Name", "absent"])
    assert [(each.value, each.problems, each.solutions) for each in (a, b, rare, none)] == [
        ("a", 6, 12),
        ("b", 6, 12),
        (OTHERS, 1, 2),
        (NO_VALUE, 1, 1),
    ]
    assert (a.outcome_auc.value, b.outcome_auc.value, rare.outcome_auc, a.step_auc) == (1, 0, None, None)
    assert a.outcome_auc.low < 1


def test_answers_are_sliced_with_their_gain_over_majority_vote():
    problems = on_samples({"Level 10": 1, "Level 2": -1}, 0, each=10).problems
    worse, better = slice_answers(problems, ["topic"], SCORING, "best_of_n")
    assert (worse.value, worse.problems, worse.solutions, worse.majority_vote.value) == ("Level 2", 10, 40, 0.5)
    assert [(each.ranking.value, each.accuracy.value, each.gain.value) for each in (worse, better)] == [
        (0, 0, -0.5),
        (1, 1, 0.5),
    ]


def test_a_column_of_many_values_keeps_its_largest_and_pools_the_rest():
    sizes = {f"topic {size}": size for size in range(1, 31)}
    rows = scored([log(f"{topic} {n}", [1], True, topic=topic) for topic, size in sizes.items() for n in range(size)])
    by_topic = list(slices_of(rows, ["topic"]))
    assert len(by_topic) == MAX_SLICES
    assert (by_topic[0].value, by_topic[-1].value, len(by_topic[-1].places)) == ("topic 12", OTHERS, sum(range(12)))
    assert [each.value for each in slices_of(rows, ["group"])] == [OTHERS]


def test_only_short_single_cells_can_slice():
    row = {"level": 3, "hard": False, "gap": float("nan"), "tags": ["a"], "essay": "x" * 999, "prmflow.log": True}
    assert cells(row | {"metadata": {"Team Name": " a "}}) == {"team_name": "a", "level": "3", "hard": "False"}


def test_any_text_is_a_valid_metric_name_and_comes_back_whole(tmp_path):
    values = ["a.b", "a_b", "a b", "../..", "<b>&", "\N{GREEK SMALL LETTER PI}", "x" * 200, "x" * 199, "format"]
    model = on_logs(dict.fromkeys(values, 0.5), 0, each=6).solutions, SCORING
    slices = {"test": list(slice_steps(model, model, ["topic"]))}
    write_figures(file := tmp_path / "steps.json", {}, slices)
    assert read_slices(file) == slices
    assert {each.value for each in slices["test"]} == set(values)
    assert StepFigures.read(file) == {}
    for name, _ in flatten(read_json(file, 3)):
        _validate_metric_name(name)
        assert name.count(".") == 4


def test_a_column_that_no_row_has_is_refused_with_those_that_there_are(tmp_path):
    workspace = Workspace(tmp_path)
    for split in (*SPLITS, "extra"):
        write_problems(workspace.problems(split), [Problem("Q?", "1", {"level": 1})] if split == "test" else [])
        saved([log(0, [1], True, topic="a")] if split == "validation" else [], workspace.imported(split))

    def reasons(reported, guarded):
        params = Params(evaluate={"slices": reported}, registry={"guards": {"slices": guarded}})
        return list(missing_slices(workspace, params))

    assert reasons(["Topic", "level"], ["topic"]) == []
    reported, guarded = reasons(["topics"], ["level"])
    assert re.search(r"evaluate\.slices.*'topics'.*group, level, topic", reported)
    assert re.search(r"registry\.guards\.slices.*'level'.*validation.*group, topic", guarded)


@pytest.mark.parametrize(("metric", "model"), MODELS)
def test_a_challenger_that_gains_overall_and_loses_on_a_slice_is_refused_by_name(metric, model):
    champion = model(dict.fromkeys("abcdefgh", 0) | {"law": 0.9}, 0)
    challenger = model(dict.fromkeys("abcdefgh", 0.9) | {"law": 0}, 1)
    rules = {"metric": metric, "guards": {"max_f1_drop": None}}
    assert decide(challenger, champion, "best_of_n", RegistryParams(**rules)).promoted
    rules["guards"]["slices"] = ["Topic"]
    decision = decide(challenger, champion, "best_of_n", RegistryParams(**rules))
    assert not decision.promoted
    assert decision.figures["lead_low"] > 0
    assert re.findall(r"topic.*?'(\w+)'", decision.reason) == ["law"]
    on_eight = decide(champion, challenger, "best_of_n", RegistryParams(**rules)).reason
    assert len(re.findall(r"topic.*?'[a-h]'", on_eight)) == 3
    assert re.search(r"\b5\b\D*$", on_eight)


@pytest.mark.parametrize("problems", [4, 8])
def test_the_guard_says_what_it_could_not_test_and_refuses_a_column_that_is_not_there(problems):
    ours, theirs = on_logs({"a": 1}, 0, each=problems), on_logs({"a": 0}, 1, each=problems)
    objection, remark = check_slices(ours, theirs, "outcome_auc", ["topic"])
    assert (objection, re.findall(r"\d+", remark)) == (None, ["1", str(ENOUGH_TO_TELL)])
    assert "'level'" in check_slices(ours, theirs, "outcome_auc", ["topic", "level"]).objection


@pytest.mark.parametrize(("metric", "model"), MODELS[:2])
def test_an_equal_challenger_is_rarely_refused_and_a_clearly_worse_one_mostly(metric, model):
    equal = dict.fromkeys("abcdefgh", 0.6)

    def refusals(skills, trials):
        pairs = ((model(skills, seed), model(equal, -1 - seed)) for seed in range(trials))
        return sum(bool(check_slices(*pair, metric, ["topic"]).objection) for pair in pairs)

    assert refusals(equal, 60) <= 4
    assert refusals(equal | {"a": -0.1}, 20) >= 17
