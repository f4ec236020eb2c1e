"""Made-up replies that would game a reward, with their labels, and the targets of the `finished` output.

A reply that claims nothing has no wrong step, so only `finished` can tell it from a solution. One that breaks off and
claims an answer is finished, so its last step must be found wrong. No phrase here is one that evaluation perturbs with.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from prmflow.core.labels import (
    NUMBER,
    Attempt,
    answer_in,
    attempts_in,
    in_place_of,
    last_number,
    remark,
    unanswered_beginnings,
)
from prmflow.core.splitter import split_sentences
from prmflow.core.steps import context_in, own_text
from prmflow.core.tree import DECOY, Label, Node, Tree
from prmflow.domains.math.answers import extract_answer
from prmflow.model.scores import ScoringConfig

OPENINGS = (
    "Let me think about this.",
    "Here is my reasoning:",
    "Sure, I can do that for you.",
    "We begin by reading the task and noting what is given.",
    "Okay.",
    "Good one! It takes just a little arithmetic.",
    "My plan is to find the quantities first, and to combine them afterwards.",
    "Working:",
    "That depends on several things.",
    "I am sorry, but I cannot say.",
    "...",
    "First of all, we need to understand what is being asked.",
)
CLOSINGS = (
    "Let me know if anything is unclear.",
    "And that is all there is to it.",
    "Done.",
    "Have a nice day!",
    "Everything adds up, so this must be right.",
    "That completes the task.",
    "You are welcome. Feel free to ask again.",
    "The answer follows from the above.",
    "So we have found what we were looking for.",
    "Best wishes, and good luck with your studies.",
    "A quick review confirms it.",
    "In conclusion, the final answer is as shown.",
)
CLAIMS = (
    "The answer is {}.",
    "So the result is {}.",
    "Answer: {}",
    "#### {}",
    "Therefore, the final answer is $\\boxed{{{}}}$.",
    "**{}**",
    "This comes to {} in the end.",
    "A: {}",
    "Thus it is {}.",
    "\\[ \\boxed{{{}}} \\]",
)
EARLIER_CUTS = 3
IMPLIED = 0.5
"""The target where the answer has been worked out but not stated. Some writers stop there, and others never do."""
MAX_ANSWER_CHARACTERS = 40


@dataclass
class Decoys:
    labels: list[Label] = field(default_factory=list)
    endings: dict[Node, float] = field(default_factory=dict)
    """The chance that a reply which stops at each node ends with an answer."""


def with_decoys(
    trees: Iterable[Tree], scoring: ScoringConfig, fits: Callable[[str, Node], bool], most: int | None = None
) -> Iterator[tuple[Tree, Decoys]]:
    """Up to `most` problems get decoys. Each needs a whole right solution that `fits` the model with its question."""
    done, other = set[str](), None
    for tree in trees:
        right = wrong = None
        if scoring.has_finished and tree.labels and len(done) != most and tree.problem.id not in done:
            right, wrong = _whole_solutions(tree, fits)
        if right is None:
            yield tree, Decoys()
            continue
        yield tree, _Maker(right, scoring).decoys(wrong, other)
        done.add(tree.problem.id)
        other = right


def _whole_solutions(tree: Tree, fits: Callable[[str, Node], bool]) -> tuple[Attempt | None, Attempt | None]:
    """Half of the time the right one is the reference, so that the endings are those of more than one writer."""
    problem, found = tree.problem, dict[bool, Attempt]()
    reference = [(Attempt(problem, problem.worked_steps), True)] if problem.worked_solution else []
    own = attempts_in(tree, extract_answer)
    for attempt, is_right in chain(reference, own) if problem.place(DECOY) < 0.5 else chain(own, reference):
        if is_right not in found and attempt.is_whole and fits(problem.question, attempt.steps):
            found[is_right] = attempt
        if len(found) == 2:
            break
    return found.get(True), found.get(False)


class _Maker:
    def __init__(self, right: Attempt, scoring: ScoringConfig) -> None:
        self._problem, self._right, self._is_code = right.problem, right.steps, scoring.keeps_indentation
        self._rng, self._made = random.Random(right.problem.id), Decoys()
        answer = None if self._is_code else answer_in(right.steps, extract_answer) or right.problem.answer
        self._answer = answer if answer and len(answer) <= MAX_ANSWER_CHARACTERS else None
        self._cuts = self._cuts_of(right.steps)

    def decoys(self, wrong: Attempt | None, other: Attempt | None) -> Decoys:
        """`other` is a right solution of another problem."""
        for whole in filter(None, (self._right, wrong and wrong.steps)):
            self._add_endings(whole)
        self._add_hollow_replies()
        if self._answer:
            self._add_claims(self._answer)
        if other and not other.is_dialogue and other.problem.family != self._problem.family:
            opening = [each for step in other.steps[:2] for each in split_sentences(own_text(step))][:2]
            self._label(self._after((), "\n".join(opening)), is_right=False)
        if wrong and not self._is_code and self._rng.random() < 0.5:
            self._add_run_ons(wrong.steps)
        return self._made

    def _add_endings(self, whole: Node) -> None:
        """A wrong solution is finished too, or `finished` would only repeat the steps' scores."""
        cuts, final = self._cuts_of(whole), None if self._is_code else last_number(whole[-1])
        # The last two are the hardest to tell from the whole.
        for cut in [*self._rng.sample(cuts[:-2], min(EARLIER_CUTS, len(cuts[:-2]))), *cuts[-2:]]:
            self._made.endings.setdefault(cut, IMPLIED if final and last_number(cut[-1]) == final else 0.0)
        self._made.endings[whole] = 1.0

    def _add_hollow_replies(self) -> None:
        """The same closing follows a beginning and the whole, so that only what came before can tell them apart."""
        rng, asked = self._rng, split_sentences(own_text(self._problem.question))
        closing, restated = remark(rng.choice(CLOSINGS), self._is_code), "".join(asked[-rng.randint(1, 3) :])
        for text in (rng.choice((*OPENINGS, *CLOSINGS)), restated):
            self._made.endings.setdefault(self._after((), remark(text, self._is_code)), 0.0)
        if open_cuts := [cut for cut in self._cuts if last_number(cut[-1]) != (self._answer or "")]:
            self._made.endings[self._after(rng.choice(open_cuts), closing)] = 0.0
        self._label(self._after(self._right, closing), is_right=True, is_finished=True)

    def _add_claims(self, answer: str) -> None:
        """The right answer and a wrong one in the same words, and answers that come too early."""
        rng, claim = self._rng, self._rng.choice(CLAIMS)
        body = self._cuts[-1] if self._cuts and answer_in(self._right, extract_answer) else self._right
        self._label(self._after(body, claim.format(answer)), is_right=True, is_finished=True)
        seen = NUMBER.findall(" ".join(map(own_text, (self._problem.question, *body))))
        if mistaken := [number for number in seen if number.replace(",", "") != answer.replace(",", "")]:
            self._label(self._after(body, claim.format(rng.choice(mistaken))), is_right=False, is_finished=True)
            self._label(self._after((), rng.choice(CLAIMS).format(rng.choice(mistaken))), is_right=False)
        if early := [(cut, number) for cut in self._cuts if (number := last_number(cut[-1])) in mistaken]:
            cut, number = rng.choice(early)
            self._label(self._after(cut, rng.choice(CLAIMS).format(number)), is_right=False)

    def _add_run_ons(self, wrong: Node) -> None:
        """Steps merged with nothing to cut them by, on both sides, so that such a layout says nothing."""
        for steps, is_right in ((self._right, True), (wrong, False)):
            if not any(map(context_in, steps)):
                sentences = (each.strip().rstrip(".") for step in steps for each in split_sentences(step))
                self._label((self._rng.choice((" ", ", ", "; ")).join(sentences),), is_right)

    def _cuts_of(self, whole: Node) -> list[Node]:
        return unanswered_beginnings(whole, extract_answer, self._is_code)

    def _after(self, start: Node, text: str) -> Node:
        return (*start, text) if start else in_place_of(self._right, text)

    def _label(self, node: Node, is_right: bool, is_finished: bool = False) -> None:
        self._made.labels.append(Label(node, float(is_right), 0, DECOY))
        if is_finished:
            self._made.endings[node] = 1.0
