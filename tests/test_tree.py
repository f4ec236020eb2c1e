import tracemalloc

import pytest

from prmflow.errors import InputError
from prmflow.problem import Problem
from prmflow.tree import ROOT, Label, Tally, Tree, read_trees, tree_writer
from support.simulated import rollout

PROBLEM = Problem("What is 2 + 2?", "4", {"level": 1})


def test_a_probe_counts_at_its_start_and_below_but_not_above():
    tree = Tree(PROBLEM, [rollout("", "ab", True), rollout("", "ac", False), rollout("a", "c", False)])
    assert tree.tally(ROOT) == Tally(1, 2)
    assert tree.tally(("a",)) == Tally(1, 3)
    assert tree.tally(("a", "c")) == Tally(0, 2)


def test_an_unknown_outcome_is_kept_but_not_counted():
    tree = Tree(PROBLEM, [rollout("", "a", True), rollout("", "ab", None, end="cut")])
    assert len(tree.rollouts) == 2
    assert tree.rollout_labels() == [Label(("a",), 1.0, 1, "rollouts")]


def test_a_tree_survives_its_file(tmp_path):
    tree = Tree(PROBLEM, [rollout("", "ab", True), rollout("a", "é\u2028", None, end="cut"), rollout("a", "", False)])
    tree.labels = [*tree.rollout_labels(), Label(("x", "y"), 0.0, 1, "judge")]
    with tree_writer(tmp_path / "trees.jsonl") as write:
        write(tree)
    [read] = read_trees(tmp_path / "trees.jsonl")
    assert (read.problem, read.rollouts, read.labels) == (tree.problem, tree.rollouts, tree.labels)


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "trees.jsonl"
    path.write_text("earlier")
    with pytest.raises(InputError), tree_writer(path):
        raise InputError
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_tree_takes_memory_in_proportion_to_its_depth():
    def peak(depth):
        tracemalloc.start()
        tree = Tree(PROBLEM, [rollout("", [f"{visit} {step}" for step in range(depth)], True) for visit in range(8)])
        tree.labels = tree.rollout_labels()
        assert len(Tree.from_record(tree.to_record()).labels) == 8 * depth
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1000) < 15 * peak(100)
