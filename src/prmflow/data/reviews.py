"""Where reviewed labels go. They follow their problem's split, and no limit leaves them out."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from prmflow.core.problem import Problem
from prmflow.core.tree import Label, Tree, step_id
from prmflow.data.near_duplicates import without_near_duplicates


def add_reviews(
    reviews: Sequence[Tree],
    problems: Mapping[str, Sequence[Problem]],
    labelled: Mapping[str, list[Tree]],
    similarity: float,
    is_held_out: Callable[[Problem], bool],
) -> int:
    """Adds the reviews to `labelled`, and returns how many were left out for being like a held-out problem."""
    known = {
        problem.id: (split, problem)
        for split in labelled
        for problem in (*problems[split], *(tree.problem for tree in labelled[split]))
    }
    held_out = [problem for split, problem in known.values() if split != "train"]
    new = [tree.problem for tree in reviews if tree.problem.id not in known and not is_held_out(tree.problem)]
    families = {problem.family for problem in held_out}
    for problem in without_near_duplicates([each for each in new if each.family not in families], held_out, similarity):
        known[problem.id] = "train", problem

    by_problem = defaultdict(list)
    for tree in _latest(reviews):
        by_problem[tree.problem.id].append(tree)
    for key in by_problem.keys() & known.keys():
        by_problem[key] = [Tree(known[key][1], tree.rollouts, tree.labels) for tree in by_problem[key]]
    for key, own in by_problem.items():
        if key not in known:
            continue
        # Training keeps what a review replaces, so that the report can count the conflicts.
        split = known[key][0]
        labelled[split].extend(own if split == "train" else _correct(labelled[split], own))
    return sum(len(own) for key, own in by_problem.items() if key not in known)


def _latest(reviews: Sequence[Tree]) -> list[Tree]:
    """A step that was reviewed twice keeps its later label."""
    seen, kept = set[str](), []
    for tree in reversed(reviews):
        own = {step_id(tree.problem, label.node): label for label in tree.labels}
        if labels := [label for step, label in own.items() if step not in seen]:
            kept.append(Tree(tree.problem, tree.rollouts, labels))
        seen.update(own)
    return kept[::-1]


def _correct(records: Sequence[Tree], reviews: Sequence[Tree]) -> list[Tree]:
    """Puts one problem's reviewed labels into the records that have their steps. Returns the reviews that are left."""
    problem = reviews[0].problem
    reviewed = {step_id(problem, label.node): label for tree in reviews for label in tree.labels}
    used = set[str]()
    for record in (each for each in records if each.problem.id == problem.id):
        nodes = [label.node for label in record.labels]
        nodes += [log.path[:depth] for log in record.logs for depth in range(1, len(log.path) + 1)]
        steps = {node: step for node in nodes if (step := step_id(problem, node)) in reviewed}
        corrected: list[Label] = [replace(reviewed[step], node=node) for node, step in steps.items()]
        record.labels = [label for label in record.labels if label.node not in steps] + corrected
        used.update(steps.values())
    left = ((tree, [each for each in tree.labels if step_id(problem, each.node) not in used]) for tree in reviews)
    return [Tree(problem, tree.rollouts, labels) for tree, labels in left if labels]
