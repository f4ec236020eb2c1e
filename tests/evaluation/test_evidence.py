"""What the gate and the intervals take for evidence."""

import asyncio
import random
import re
from dataclasses import replace

import pytest

from prmflow.config.params import Params, RegistryParams
from prmflow.core.labels import labelled_path
from prmflow.core.problem import Problem, write_problems
from prmflow.evaluation.comparison import ModelScores
from prmflow.evaluation.gate import decide
from prmflow.evaluation.held_out import labelled_solutions, with_scores
from prmflow.evaluation.intervals import lower_bound, mean_estimate
from prmflow.evaluation.measures import measure_reranking
from prmflow.evaluation.samples import ProblemSamples, Sample, read_samples, write_samples
from prmflow.evaluation.step_metrics import first_error_f1
from prmflow.model.scores import ScoringConfig, StepProbabilities
from prmflow.registry.comparison import uncalibrated_labels
from prmflow.workspace.folder import Workspace
from support.labelled import labelled_trees, saved
from support.logs import write_rows
from support.scored_logs import log
from support.small import PROBLEMS


def samples(problem, is_ranked):
    own = [Sample(0, True, 1, [0.9 if is_ranked else 0.1]), Sample(1, False, 1, [0.5])]
    return ProblemSamples(problem.id, own, family=problem.family)


def solutions(problems, is_found):
    trees = [labelled_path(each, [f"Step {value}."], [value], "test") for each in problems for value in (0, 1)]
    return [
        with_scores(each, StepProbabilities([float(each.first_error() < 0 or not is_found(each.problem))], []))
        for each in labelled_solutions(trees)
    ]


def variants(wordings, each):
    return [
        Problem(f"Add {number} to {'x' * (1 + wording)}", "1") for wording in range(wordings) for number in range(each)
    ]


@pytest.mark.parametrize("differences", [[0] * 30, [0] * 29 + [0.01]])
def test_ties_leave_room_for_problems_that_differ(differences):
    assert lower_bound(differences) == pytest.approx(-0.116, abs=0.005)


@pytest.mark.parametrize("metric", ["ranking", "f1", "step_auc"])
@pytest.mark.parametrize(("problems", "promoted"), [(30, False), (300, True)])
def test_a_tie_shows_no_worse_only_on_enough_problems(metric, problems, promoted):
    own = variants(problems, 1)
    model = ModelScores([samples(each, True) for each in own], ScoringConfig(), solutions(own, lambda _: True))
    assert decide(model, model, "best_of_n", RegistryParams(metric=metric, margin=-0.02)).promoted == promoted


def test_ten_problems_of_each_wording_are_no_more_evidence_than_one(tmp_path):
    def is_easy(problem):
        return random.Random(problem.family).random() < 0.7

    figures = []
    for problems in (variants(20, 1), variants(20, 10)):
        write_samples(tmp_path / "scores", [samples(each, is_easy(each)) for each in problems])
        scored = read_samples(tmp_path / "scores", problems)
        reranking, families = measure_reranking(scored, ScoringConfig())[0], [each.family for each in problems]
        bound = lower_bound([is_easy(each) - 0.5 for each in problems], families)
        f1 = first_error_f1(solutions(problems, is_easy), ScoringConfig()).lower_bound()
        figures.append([reranking.ranking.low, reranking.methods["best_of_n"].gain.low, bound, f1])
    assert figures[1] == pytest.approx(figures[0], abs=0.01)
    assert mean_estimate(list(map(is_easy, problems))).low > figures[1][0] + 0.1


def test_one_wording_alone_leaves_f1_wide_open():
    interval = first_error_f1(solutions(variants(1, 50), lambda _: True), ScoringConfig()).estimate()
    assert (interval.value, interval.low, interval.high) == pytest.approx((1, 0.025, 1))


@pytest.mark.parametrize("metric", ["ranking", "f1"])
def test_the_gate_counts_a_wording_once(metric):
    own = variants(3, 20)
    model = ModelScores([samples(each, True) for each in own], ScoringConfig(), solutions(own, lambda _: True))
    decision = decide(model, model, "best_of_n", RegistryParams(metric=metric, margin=-0.9))
    assert (decision.promoted, decision.figures) == (False, {"problems": 3})
    assert re.search(r"\b3\b.*registry\.min_problems.*\b60\b", decision.reason)


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path)
    write_problems(workspace.problems("validation"), PROBLEMS[:40])
    saved(labelled_trees(PROBLEMS[:40]), workspace.samples("validation"))
    saved([labelled_path(each, ["A step."], [1], "test") for each in PROBLEMS[40:80]], workspace.imported("validation"))
    return workspace


def test_the_guards_have_mutation_labels_too(workspace):
    params = Params(annotate={"method": "mutation"})
    sources = {
        label.source
        for tree in asyncio.run(uncalibrated_labels(workspace, params, set(), True))
        for label in tree.labels
    }
    assert sources == {"test", "mutation"}


def test_a_file_of_guard_labels_loses_the_problems_that_were_calibrated_on_and_their_near_duplicates(workspace):
    by_samples, by_labels = PROBLEMS[0], next(each for each in PROBLEMS[40:80] if each.place("tuning") < 0.1)
    near_duplicate, new = replace(by_samples, question=f"{by_samples.question} Why?"), Problem("What is new?", "")
    rows = [
        f'{{"prompt": "{each.question}", "completions": ["A."], "labels": [true]}}'
        for each in (by_samples, by_labels, near_duplicate, new)
    ]
    (workspace.root / "guard.jsonl").write_text("\n".join(rows))
    params = Params(registry={"guards": {"labels": "guard.jsonl"}})
    kept = asyncio.run(uncalibrated_labels(workspace, params, {by_samples.id}, True))
    assert [tree.problem.question for tree in kept] == [new.question]


def test_a_guard_file_is_split_as_the_workspace_splits_and_leaves_validation_its_outcomes(workspace):
    saved([log(number, ["A step."], True, [1]) for number in range(20)], workspace.imported("validation"))
    write_rows(workspace.root / "guard.jsonl", [{"problem": "New?", "response": "a\nb\n\nc", "step_labels": [1, 0]}])
    params = Params(policy={"steps": "paragraph"}, registry={"guards": {"labels": "guard.jsonl"}})
    own, *logs = asyncio.run(uncalibrated_labels(workspace, params, set(), False))
    assert [label.node[-1] for label in own.labels] == ["a\nb\n\n", "c"]
    assert {(tree.logs[0].correct, len(tree.labels)) for tree in logs} == {(True, 0)}
