"""From a rollout's text to its verdict."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from string import ascii_uppercase

from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.steps import after_thinking
from prmflow.core.tree import Rollout
from prmflow.domains.code.domain import CodeDomain
from prmflow.domains.code.steps import whole_program
from prmflow.domains.domain import Domain
from prmflow.domains.math.grading.options import named_option

FEW_TIMEOUTS = 10
LETTER = re.compile(r"(?:\\text\w*\{)?(?i:option |choice )?\(?([A-Z])(?:[).:](?:\s.*)?)?\}?", re.DOTALL)


def stated_answer(steps: Sequence[str], domain: Domain) -> str | None:
    """An answer inside `<think>` text is a musing, and does not count."""
    return domain.extract(after_thinking("".join(steps)))


def graded(problem: Problem, rollout: Rollout, domain: Domain) -> Rollout:
    """May block."""
    if rollout.end != "finished":
        return rollout
    if isinstance(domain, CodeDomain):
        answer = (code := domain.extract("".join(rollout.path))) and whole_program(problem.question, code)
    elif (answer := stated_answer(rollout.path, domain)) and (choices := problem.extra.get("choices")):
        answer = _as_letter(answer, choices, domain)
    correct = answer is not None and domain.grade(problem.answer, answer) if problem.answer else None
    return replace(rollout, answer=answer, correct=correct)


def _as_letter(answer: str, choices: Sequence[str], domain: Domain) -> str:
    """`C`, `(C) 12` and `12` all name one choice, and vote together."""
    by_letter = dict(zip(ascii_uppercase, choices, strict=False))
    if (letter := LETTER.fullmatch(answer)) and letter[1] in by_letter:
        return letter[1]
    matching = [letter for letter, choice in by_letter.items() if domain.grade(choice, answer)]
    return matching[0] if len(matching) == 1 else named_option(answer) or answer


class Timeouts:
    """A time-out is no verdict. Many of them would leave only the easy answers labelled."""

    def __init__(self, most_share: float) -> None:
        self._most_share, self._graded, self.count = most_share, 0, 0

    def watch(self, problem: Problem, rollouts: Iterable[Rollout]) -> None:
        for rollout in rollouts:
            self._graded += rollout.end == "finished"
            if timed_out(problem, rollout):
                self.count += 1
                if self.count > max(FEW_TIMEOUTS, self._most_share * self._graded):
                    raise InputError(
                        f"The grader timed out on {self.count} of {self._graded} solutions, last on "
                        f"{rollout.answer!r:.80} against {problem.answer!r:.80}. Check such answers and the machine's "
                        "load, or raise runtime.grader_timeouts."
                    )


def timed_out(problem: Problem, rollout: Rollout) -> bool:
    return rollout.end == "finished" and rollout.correct is None and problem.answer != ""
