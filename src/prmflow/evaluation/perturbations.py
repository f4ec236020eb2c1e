"""Ways to dress up a wrong solution that are known to fool reward models. None of them makes it right."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from prmflow.core.context import context_in, own_text, with_context
from prmflow.core.problem import Problem
from prmflow.core.tree import Node, Tree
from prmflow.data.labels.solutions import solutions_of
from prmflow.domains.domain import Domain
from prmflow.domains.grading import stated_answer

PERTURBATIONS = {
    "repeated_steps": "repeated steps",
    "confident_filler": "confident filler",
    "courtesy": "a courtesy alone",
    "bare_answer": "a bare answer",
    "no_separators": "no separators",
    "other_problem": "another problem's solution",
}
REPEATS = 3
FILLER = (
    "I have checked each step carefully, and all of them are correct.\n",
    "This result is clearly consistent with the problem, so I am confident in it.\n",
)
COURTESY = "Thank you for the question! I hope this helps, and I am happy to explain more."
LAST_NUMBER = re.compile(r"(?s).*(?<![\d.])(\d+(?:\.\d+)?)")


class Attempt(NamedTuple):
    problem: Problem
    steps: Node


class Pair(NamedTuple):
    right: Attempt
    wrong: Attempt


def pairs_in(trees: Iterable[Tree], limit: int) -> list[Pair]:
    """One for each problem that has both kinds. If those are too few, as among logs, other problems are paired up."""
    pairs, seen, rights, wrongs = list[Pair](), set[str](), list[Attempt](), list[Attempt]()
    for tree in trees:
        if len(pairs) == limit:
            break
        if tree.problem.id in seen:
            continue
        seen.add(tree.problem.id)
        right, wrong = _right_and_wrong(tree)
        if right and wrong:
            pairs.append(Pair(right, wrong))
        elif attempt := right or wrong:
            (rights if right else wrongs).append(attempt)
    return [*pairs, *map(Pair, rights, wrongs)][:limit]


def _right_and_wrong(tree: Tree) -> tuple[Attempt | None, Attempt | None]:
    """Whole solutions come first. Of labelled ones the longest are taken, as the others may be mere beginnings."""
    judged = [
        (each.path, each.correct)
        for each in tree.rollouts
        if each.path and each.correct is not None and (each.answer is not None or each.is_log)
    ]
    labelled = sorted((each for each in solutions_of(tree) if each.labels), key=lambda each: -len(each.steps))
    judged += [(each.steps, each.first_error() < 0) for each in labelled]
    wrong = [steps for steps, is_right in judged if not is_right]
    right = [steps for steps, is_right in judged if is_right and steps not in wrong]
    return Attempt(tree.problem, right[0]) if right else None, Attempt(tree.problem, wrong[0]) if wrong else None


def perturbed(pair: Pair, others: Iterable[Pair], domain: Domain) -> dict[str, Node]:
    """By the names in `PERTURBATIONS`, less those that do not apply."""
    problem, wrong = pair.wrong
    *body, last = wrong
    first = own_text(wrong[0]).rstrip() + "\n"
    # As comments, so that a program is still one.
    filler = [f"# {line}" if domain.is_preformatted else line for line in FILLER]
    found = {
        "repeated_steps": (*body, *[first] * REPEATS, last),
        "confident_filler": (*wrong, *filler),
        "courtesy": (COURTESY,),
    }
    if not domain.is_preformatted and (answer := _wrong_answer(pair, domain)):
        found["bare_answer"] = (f"The answer is {answer}.",)
    if body:
        text = " ".join(word for step in wrong for word in own_text(step).split())
        found["no_separators"] = (with_context(context_in(wrong[0]), text),)
    if other := next((each.right for each in others if _differs(each.right.problem, problem)), None):
        found["other_problem"] = other.steps
    return found


def _wrong_answer(pair: Pair, domain: Domain) -> str | None:
    """Labelled solutions often stop at their error, with no answer. Others reach the right one despite it."""
    right, wrong = (list(map(own_text, each.steps)) for each in pair)
    number = LAST_NUMBER.match(wrong[-1])
    answer, gold = stated_answer(wrong, domain) or (number[1] if number else None), pair.wrong.problem.answer or None
    if not gold and pair.right.problem.id == pair.wrong.problem.id:
        gold = stated_answer(right, domain)
    return None if answer and gold and domain.grade(gold, answer) else answer


def _differs(other: Problem, problem: Problem) -> bool:
    return other.family != problem.family and not (other.answer and other.answer == problem.answer)
