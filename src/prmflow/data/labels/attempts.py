"""A problem's right and wrong solutions, and their beginnings. Decoys and perturbations are both made from these."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prmflow.core.context import context_in, has_user_turn, own_text, with_context
from prmflow.core.problem import FROM_LOG, Problem
from prmflow.core.sentences import split_sentences
from prmflow.core.steps import after_thinking
from prmflow.core.tree import Node, Tree
from prmflow.data.labels.solutions import solutions_of

NUMBER = re.compile(r"(?<![\d.])\d+(?:,\d{3})*(?:\.\d+)?")
Extract = Callable[[str], str | None]
"""Finds the final answer that a text states."""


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
