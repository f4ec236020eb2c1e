"""What a tree says of its solutions: the labels that hold, the labelled solutions, and right and wrong attempts."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from prmflow.core.files import read_lines
from prmflow.core.problem import FROM_LOG, Problem
from prmflow.core.splitter import split_sentences
from prmflow.core.steps import after_thinking, context_in, has_user_turn, own_text, with_context
from prmflow.core.tree import (
    ADAPTIVE,
    OUTCOME,
    REVIEW,
    ROOT,
    TEACHER_OUTCOME,
    Label,
    Node,
    Rollout,
    Tree,
    Trie,
    nodes_on,
    parse_tree,
    read_trees,
    step_id,
)

NUMBER = re.compile(r"(?<![\d.])\d+(?:,\d{3})*(?:\.\d+)?")
Extract = Callable[[str], str | None]
"""Finds the final answer that a text states."""


def training_trees(files: Sequence[Path]) -> Iterator[Tree]:
    """The files' trees, less the labels that others replace. Labels of logs must come before the logs' outcomes."""
    problems, reviewed = reviewed_steps(files)
    labelled = set[str]()

    def holds(label: Label, step: str) -> bool:
        return label.source == REVIEW or not (step in reviewed or (label.source == OUTCOME and step in labelled))

    for tree in chain.from_iterable(map(read_trees, files)):
        if tree.logs or tree.problem.id in problems:
            steps = [(label, step_id(tree.problem, label.node)) for label in tree.labels]
            labelled.update(step for label, step in steps if label.source != OUTCOME)
            tree.labels = [label for label, step in steps if holds(label, step)]
        yield tree


def reviewed_steps(files: Sequence[Path]) -> tuple[set[str], set[str]]:
    """The ids of the problems that have a reviewed step, and of those steps."""
    trees = read_reviews(files)
    steps = {step_id(tree.problem, each.node) for tree in trees for each in tree.labels if each.source == REVIEW}
    return {tree.problem.id for tree in trees}, steps


def read_reviews(files: Sequence[Path]) -> list[Tree]:
    """The trees that hold reviewed labels. Only lines that name that source are parsed."""

    def parse(line: str) -> Tree | None:
        return parse_tree(line) if f'"{REVIEW}"' in line else None

    trees = (tree for file in files for tree in read_lines(file, "trees", parse) if tree)
    return [tree for tree in trees if any(label.source == REVIEW for label in tree.labels)]


def with_outcome_labels(tree: Tree) -> Tree:
    """Each step of a log that has no step label gets the share of such logs through it that passed."""
    labelled = {label.node for label in tree.labels}
    bare = [log for log in tree.logs if not any(log.path[: len(node)] == node for node in labelled)]
    outcomes = [replace(label, source=OUTCOME) for label in Tree(tree.problem, bare).rollout_labels()]
    return Tree(tree.problem, tree.rollouts, [*tree.labels, *outcomes]) if outcomes else tree


def with_visits(labels: list[Label], tree: Tree) -> list[Label]:
    """Fills in the `visits` of adaptive labels: the graded rollouts that contain the step.

    Unlike `Tree.tally`, it includes those that start after the step, since a correct one shows the step is correct.
    """
    if not any(map(_is_uncounted, labels)):
        return labels
    trie = Trie()
    graded = (each for each in tree.rollouts if each.correct is not None and not each.one_step)
    visits = Counter(number for each in graded for number in trie.walk(each.path))
    return [replace(each, visits=visits[trie.add(each.held_node)]) if _is_uncounted(each) else each for each in labels]


def _is_uncounted(label: Label) -> bool:
    return label.source == ADAPTIVE and not label.visits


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


def labelled_path(problem: Problem, steps: Sequence[str], values: Sequence[float | None], source: str) -> Tree:
    path = tuple(steps)
    labels = [Label(path[:depth], value, 0, source) for depth, value in enumerate(values, start=1) if value is not None]
    return Tree(problem, labels=labels)


def whole_solution(steps: Sequence[str], author: str, correct: bool | None = None) -> Rollout:
    return Rollout(ROOT, tuple(steps), "finished", 0, author, 0, correct=correct)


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
        nodes = nodes_on(log.path)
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
        own = list(map(labels.get, nodes_on(leaf)))
        solutions.append(LabelledSolution(tree.problem, whole.path if whole else leaf, own, whole))
    return solutions


class Attempt(NamedTuple):
    problem: Problem
    steps: Node
    is_whole: bool = True
    """Labelled solutions often stop before their answer."""

    @property
    def is_dialogue(self) -> bool:
        """Whether the user speaks again, so that the question alone does not say what the task is."""
        return any(map(has_user_turn, self.steps))


def attempts_in(tree: Tree, extract: Extract) -> Iterator[tuple[Attempt, bool]]:
    """Each with whether it is right. Those with an outcome come first, and then labelled ones, from the longest."""
    problem = tree.problem
    for each in tree.rollouts:
        if each.path and each.correct is not None and (each.answer is not None or each.is_log):
            yield Attempt(problem, each.path), each.correct
    for own in sorted((each for each in solutions_of(tree) if each.labels), key=lambda each: -len(each.steps)):
        is_given_whole = FROM_LOG in problem.extra if own.is_log else own.rollout is not None
        is_whole = is_given_whole or own.steps == problem.worked_steps or answer_in(own.steps, extract) is not None
        yield Attempt(problem, own.steps, is_whole), own.first_error() < 0


def answer_in(steps: Node, extract: Extract) -> str | None:
    return extract(after_thinking("\n".join(own_text(step).rstrip() for step in steps)))


def last_number(text: str) -> str | None:
    numbers = NUMBER.findall(own_text(text))
    return numbers[-1].replace(",", "") if numbers else None


def remark(text: str, is_code: bool) -> str:
    """In a program it is a comment, so that the program is still one."""
    return f"# {' '.join(text.split())}\n" if is_code else text


def in_place_of(steps: Node, text: str) -> Node:
    """Another reply, after whatever a chat had before its first step."""
    return (with_context(context_in(steps[0]), text),)


def unanswered_beginnings(steps: Node, extract: Extract, is_code: bool) -> list[Node]:
    """Those that come before the answer is first stated, from the shortest."""
    cuts = _beginnings(steps, by_sentence=not is_code)
    while cuts and not is_code and answer_in(cuts[-1], extract) is not None:
        cuts.pop()
    return cuts


def _beginnings(steps: Node, by_sentence: bool) -> list[Node]:
    """Every way to stop early, from the shortest. A turn that the user answers is a whole reply, and so not one."""
    found = list[Node]()
    for depth, step in enumerate(steps):
        sentences = split_sentences(own_text(step)) if by_sentence else []
        cuts = ("".join(sentences[:count]) for count in range(1, len(sentences)))
        found += [(*steps[:depth], with_context(context_in(step), text)) for text in cuts]
        if depth + 1 < len(steps) and not has_user_turn(steps[depth + 1]):
            found.append(steps[: depth + 1])
    return found


def steps_among(tree: Tree, ids: Container[str]) -> dict[Node, str]:
    """The labelled or logged steps of `tree` that have one of these ids, each with its id."""
    nodes = [label.node for label in tree.labels]
    nodes += [log.path[:depth] for log in tree.logs for depth in range(1, len(log.path) + 1)]
    return {node: step for node in nodes if (step := step_id(tree.problem, node)) in ids}
