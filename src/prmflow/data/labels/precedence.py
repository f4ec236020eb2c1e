"""Which label holds when a step has several: a review replaces all others, and any other replaces an outcome."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from prmflow.core.files import read_lines
from prmflow.core.tree import OUTCOME, REVIEW, Label, Tree, parse_tree, read_trees, step_id


def with_outcome_labels(tree: Tree) -> Tree:
    """Each step of a log that has no step label gets the share of such logs through it that passed."""
    labelled = {label.node for label in tree.labels}
    bare = [log for log in tree.logs if not any(log.path[: len(node)] == node for node in labelled)]
    outcomes = [replace(label, source=OUTCOME) for label in Tree(tree.problem, bare).rollout_labels()]
    return Tree(tree.problem, tree.rollouts, [*tree.labels, *outcomes]) if outcomes else tree


def read_reviews(files: Sequence[Path]) -> list[Tree]:
    """The trees that hold reviewed labels. Only lines that name that source are parsed."""

    def parse(line: str) -> Tree | None:
        return parse_tree(line) if f'"{REVIEW}"' in line else None

    trees = (tree for file in files for tree in read_lines(file, "trees", parse) if tree)
    return [tree for tree in trees if any(label.source == REVIEW for label in tree.labels)]


def training_trees(files: Sequence[Path]) -> Iterator[Tree]:
    """The files' trees, less the labels that others replace. Labels of logs must come before the logs' outcomes."""
    reviews = read_reviews(files)
    problems = {tree.problem.id for tree in reviews}
    reviewed = {step_id(tree.problem, each.node) for tree in reviews for each in tree.labels if each.source == REVIEW}
    labelled = set[str]()

    def holds(label: Label, step: str) -> bool:
        return label.source == REVIEW or not (step in reviewed or (label.source == OUTCOME and step in labelled))

    for tree in chain.from_iterable(map(read_trees, files)):
        if tree.logs or tree.problem.id in problems:
            steps = [(label, step_id(tree.problem, label.node)) for label in tree.labels]
            labelled.update(step for label, step in steps if label.source != OUTCOME)
            tree.labels = [label for label, step in steps if holds(label, step)]
        yield tree
