"""Viewing a labelled tree as separate solutions, which is how most formats and benchmarks hold labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, TEACHER_OUTCOME, Label, Node, Rollout, Tree


@dataclass(frozen=True)
class LabelledSolution:
    problem: Problem
    steps: Node
    """There may be more steps than labels."""
    labels: list[Label | None]
    rollout: Rollout | None
    """The whole solution, where it is known to be one."""

    @property
    def is_log(self) -> bool:
        """In a log, a step with no label is neither right nor wrong, and steps after an error may have labels."""
        return self.rollout is not None and self.rollout.is_log

    def verdicts(self, neutral: str = "positive") -> list[bool]:
        """Whether each step is correct, up to the last label. An unlabelled step before that counts as correct."""
        return [label is None or (neutral == "positive" if label.neutral else label.value > 0) for label in self.labels]

    def first_error(self, neutral: str = "positive") -> int:
        return next((index for index, right in enumerate(self.verdicts(neutral)) if not right), -1)


def solutions_of(tree: Tree) -> list[LabelledSolution]:
    """One solution for each labelled leaf, except those that are wrong at an unknown step.

    Each log with a label or an outcome is a solution, whole.
    """
    labels = {label.node: label for label in reversed(tree.labels)}
    inner = {node[:depth] for node in labels for depth in range(len(node))}
    solutions = []
    for log in tree.logs:
        nodes = [log.path[:depth] for depth in range(1, len(log.path) + 1)]
        inner.update(nodes)
        last = max((len(node) for node in nodes if node in labels), default=0)
        if last or log.correct is not None:
            solutions.append(LabelledSolution(tree.problem, log.path, list(map(labels.get, nodes[:last])), log))
    for leaf in dict.fromkeys(label.node for label in tree.labels if label.node not in inner):
        if labels[leaf].source == TEACHER_OUTCOME and labels[leaf].value == 0:
            continue
        # Unlabelled steps may follow an error, but after a correct step they would be taken as correct too.
        rollouts = (each for each in tree.rollouts if each.end == "finished" and each.path[: len(leaf)] == leaf)
        whole = next((each for each in rollouts if each.path == leaf or labels[leaf].value == 0), None)
        own = [labels.get(leaf[:depth]) for depth in range(1, len(leaf) + 1)]
        solutions.append(LabelledSolution(tree.problem, whole.path if whole else leaf, own, whole))
    return solutions


def chain(problem: Problem, steps: Sequence[str], values: Sequence[float | None], source: str) -> Tree:
    path = tuple(steps)
    labels = [Label(path[:depth], value, 0, source) for depth, value in enumerate(values, start=1) if value is not None]
    return Tree(problem, labels=labels)


def whole_solution(steps: Sequence[str], author: str, correct: bool | None = None) -> Rollout:
    return Rollout(ROOT, tuple(steps), "finished", 0, author, 0, correct=correct)


def merged(trees: Iterable[Tree]) -> list[Tree]:
    """One tree for each question, with each label and each log once."""
    problems: dict[str, Problem] = {}
    labels: dict[str, dict[Label, None]] = {}
    logs: dict[str, dict[Rollout, None]] = {}
    for tree in trees:
        known = problems.get(key := tree.problem.id, tree.problem)
        problems[key] = replace(
            known, answer=known.answer or tree.problem.answer, extra=tree.problem.extra | known.extra
        )
        labels.setdefault(key, {}).update(dict.fromkeys(tree.labels))
        logs.setdefault(key, {}).update(dict.fromkeys(tree.logs))
    return [Tree(problem, logs[key], labels[key]) for key, problem in problems.items()]
