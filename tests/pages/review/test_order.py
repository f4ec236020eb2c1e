"""Which solutions are offered, and in what order."""

import json
from dataclasses import replace

import pytest

from prmflow.core.errors import InputError
from prmflow.core.labels import labelled_path
from prmflow.core.problem import LOGGED, Problem, write_problems
from prmflow.core.tree import MUTATION, REVIEW, Label
from prmflow.pages.review import queue as queues
from prmflow.pages.review.pending import ModelView, Reviewable, priority
from support.labelled import saved
from support.reviewing import empty_workspace, queue_of, sampled, with_trees


@pytest.fixture
def workspace(tmp_path):
    return empty_workspace(tmp_path)


def offered(queue):
    """The last step of each solution, when all are skipped."""
    steps, after = [], None
    while solution := queue.next(after):
        steps.append(solution.steps[-1])
        after = solution.id
    return steps


def test_convincing_wrong_solutions_and_disagreements_come_first(workspace):
    outcomes = {"plain": True, "caught": False, "unknown": None, "disputed": None, "doubted": True, "convincing": False}
    trees = [sampled(name, (["First.", name], right)) for name, right in outcomes.items()]
    trees[3].labels = [Label(("First.",), 0.75, 4, "rollouts")]
    scores = {"plain": 0.95, "caught": 0.1, "unknown": 0.25, "disputed": 0.02, "doubted": 0.1, "convincing": 0.6}
    queue = queue_of(with_trees(workspace, trees), {name: [score, 0.9] for name, score in scores.items()}, 0.2)
    assert offered(queue) == ["convincing", "disputed", "doubted", "unknown", "caught", "plain"]
    assert queue.skipped() == 6


def test_with_no_model_wrong_solutions_come_first_and_problems_take_turns(workspace):
    trees = [sampled(name, ([f"{name}0"], True), ([f"{name}1"], False), ([f"{name}2"], False)) for name in "ab"]
    queue = queue_of(with_trees(workspace, trees))
    assert offered(queue) == ["a1", "b1", "a2", "b2", "a0", "b0"]
    assert "prmflow run" in queue.scorer.trouble


def test_only_whole_training_solutions_are_offered(workspace):
    own, moved = sampled("Own?", (["sampled"], True), (["\ud83d"], True)), sampled("Moved?", (["moved"], False))
    own.add([replace(own.rollouts[0], steps=("cut",), end="cut")])
    own.labels = [Label(("planted",), 0.0, 0, MUTATION)]
    with_trees(workspace, [own, moved], [labelled_path(Problem("Imported?", ""), ["a", "imported"], [1.0, 0.0], "trl")])
    saved([own], workspace.labels)
    write_problems(workspace.problems("train"), [own.problem, Problem("Logged?", "1", {LOGGED: ["One.\nlogged"]})])
    for split in ("validation", "test", "extra"):
        saved([moved], workspace.samples(split))
        saved([labelled_path(moved.problem, ["held out"], [0.0], "trl")], workspace.imported(split))
    assert sorted(offered(queue_of(workspace))) == ["imported", "logged", "sampled"]


def test_reviewed_solutions_are_left_out_and_a_half_rated_one_resumes(workspace, monkeypatch):
    names = ["new", "whole", "wrong", "elsewhere", "undone", "half"]
    trees = [sampled(name, (["First.", name], name == "half")) for name in names]
    queue = queue_of(with_trees(workspace, trees))
    solutions = {each.steps[-1]: each for each in queue.candidates.values()}
    for name, index, rating in [("half", 0, "right"), ("whole", 1, "neutral"), ("wrong", 0, "wrong")]:
        queue.file.rate(solutions[name], index, rating)
    # As prepare left it, before one review was undone.
    saved([labelled_path(tree.problem, ["First."], [0.0], REVIEW) for tree in trees[3:5]], workspace.imported("train"))
    row = {"source": REVIEW, "problem": "undone", "steps": ["First.", "undone"], "labels": ["wrong", None]}
    workspace.sources.mkdir()
    (workspace.sources / "reviews.jsonl").write_text(json.dumps(row))
    monkeypatch.setattr(queues, "READ_AT_ONCE", 1)
    assert offered(queue_of(workspace)) == ["half", "new", "undone"]


def test_a_large_workspace_is_read_in_parts_until_all_was_offered(workspace, monkeypatch):
    monkeypatch.setattr(queues, "READ_AT_ONCE", 4)
    monkeypatch.setattr(queues, "READ_SECONDS", 600)
    monkeypatch.setattr(queues, "PER_PROBLEM", 2)
    trees = [sampled(name, *(([f"{name}{number}"], False) for number in range(3))) for name in "abcde"]
    queue = queue_of(with_trees(workspace, trees))
    assert len(queue.candidates) == 4
    assert sorted(offered(queue)) == [f"{name}{number}" for name in "abcde" for number in range(3)]


def test_a_workspace_with_no_solution_says_what_to_run(workspace):
    with pytest.raises(InputError, match=r"`prmflow run`.*`dvc repro prepare`"):
        queue_of(workspace)
    with pytest.raises(InputError, match=r"`prmflow run`.*generate\.samples\.train"):
        queue_of(with_trees(workspace, []))


def test_a_wrong_solution_that_was_read_in_part_is_ordered_as_one_with_no_scores():
    candidate = Reviewable(Problem("Why?", ""), ("a", "b"), (None, None), correct=False)
    assert priority(candidate, ModelView([0.99], 0.5)) == priority(candidate, None)
