"""The training logs that a judge or a teacher is asked about."""

from collections.abc import Callable, Iterator
from pathlib import Path

from prmflow.core.problem import Problem
from prmflow.core.tree import OUTCOME, REVIEW, Node, Tree, read_trees, step_id
from prmflow.data.labels.precedence import read_reviews


def logs_to_label(imported: Path, has_verdict: Callable[[Problem, Node], bool]) -> Iterator[Tree]:
    """Trees with no labels, of the logs that have no step label of the team's or a reviewer's.

    A log that was reviewed after it was judged stays, so that correcting one step does not lose the others' labels.
    """
    reviews = read_reviews([imported])
    problems = {tree.problem.id for tree in reviews}
    reviewed = {step_id(tree.problem, each.node) for tree in reviews for each in tree.labels if each.source == REVIEW}
    for tree in read_trees(imported):
        problem, logs = tree.problem, []
        labelled = {label.node for label in tree.labels if label.source != OUTCOME} if tree.logs else set()
        for log in tree.logs:
            nodes = [log.path[:depth] for depth in range(1, len(log.path) + 1)]
            is_reviewed = problem.id in problems and any(step_id(problem, node) in reviewed for node in nodes)
            if labelled.isdisjoint(nodes) and (not is_reviewed or has_verdict(problem, log.path)):
                logs.append(log)
        if logs:
            yield Tree(problem, logs)
