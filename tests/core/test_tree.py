import random
import tracemalloc

import pytest

from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Label, StoredNodes, Tally, Tree, read_trees, read_trees_of, tree_writer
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


def test_each_stored_node_is_its_parent_and_one_more_step():
    rng = random.Random(0)
    entries = [(index if rng.random() < 0.7 else rng.randint(0, index), str(index)) for index in range(300)]
    nodes = StoredNodes(entries)
    assert nodes[0] == ROOT
    assert [nodes[index + 1] for index in range(300)] == [(*nodes[parent], step) for parent, step in entries]


@pytest.mark.parametrize("entries", [[(0, "a")], [(2, "a"), (1, "b")], [(0, "a"), (2, "b")], [(0, "a"), (-1, "b")]])
def test_a_node_that_is_missing_or_its_own_ancestor_is_an_error(entries):
    with pytest.raises(IndexError):
        StoredNodes(entries)[2]


def test_only_the_trees_that_are_asked_for_are_read(tmp_path):
    wanted = Problem('Is {"a": 1} a set?', "{no}")
    with tree_writer(file := tmp_path / "trees.jsonl") as write:
        for problem in (PROBLEM, wanted):
            write(Tree(problem, [rollout("", "ab", True)]))
    assert [(tree.problem, tree.rollouts[0].path) for tree in read_trees_of(file, {wanted.id})] == [
        (wanted, ("a", "b"))
    ]
