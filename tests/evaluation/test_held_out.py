from dataclasses import replace

from prmflow.core.labels import labelled_path
from prmflow.core.problem import Problem
from prmflow.data.builtin import builtin_problems
from prmflow.data.near_duplicates import Fingerprints
from prmflow.evaluation.held_out import HeldOut, labelled_solutions, with_scores
from prmflow.evaluation.samples import ProblemSamples, Sample
from prmflow.model.scores import StepProbabilities

PROBLEMS = builtin_problems(200)


def held_out(sampled, labelled):
    trees = [labelled_path(each, ["A step."], [1], "test") for each in labelled]
    solutions = [with_scores(each, StepProbabilities([0.5], [])) for each in labelled_solutions(trees)]
    return HeldOut(
        sampled, [ProblemSamples(each.id, [Sample(0, True, 1, [0.5])]) for each in sampled], trees, solutions
    )


def scored_ids(part):
    return {each.id for each in part.samples} | {each.problem_id for each in part.solutions}


def test_no_problem_both_calibrates_and_judges_whatever_its_evidence():
    whole = held_out(PROBLEMS[:120], PROBLEMS[80:])
    calibration, judged = whole.calibration_part(0.3), whole.judged_part(0.3)
    assert 0 < len(calibration.ids) < len(judged.ids)
    assert judged.ids == whole.ids - calibration.ids
    assert (scored_ids(calibration), scored_ids(judged)) == (calibration.ids, judged.ids)


def test_a_problem_keeps_its_part_as_data_grows():
    few, many = HeldOut(PROBLEMS[:100]), HeldOut(PROBLEMS)
    assert few.calibration_part(0.3).ids == many.calibration_part(0.3).ids & few.ids


def test_each_kind_of_evidence_keeps_a_problem_to_judge_on():
    judged = held_out(PROBLEMS[:2], PROBLEMS[2:4]).judged_part(0.999)
    assert (len(judged.samples), len(judged.solutions)) == (1, 1)


def test_what_a_model_has_seen_is_left_out_with_its_near_duplicates():
    seen, new = PROBLEMS[0], Problem("What is new?", "1")
    own = [seen, replace(seen, question=f"{seen.question} Why?"), new]
    assert scored_ids(held_out(own, own).unseen(Fingerprints.of([seen]), 0.8)) == {new.id}


def test_a_limit_takes_the_same_problems_in_any_order():
    first = HeldOut(PROBLEMS).first(5).ids
    assert (len(first), first) == (5, HeldOut(PROBLEMS[::-1]).first(5).ids)
    assert len(HeldOut(PROBLEMS).first(None).problems) == 200
