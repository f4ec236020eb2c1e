"""A problem: a question with a checkable answer, its identity and its family, and the files that hold problems."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from prmflow.core.files import digest, parse_record, read_lines, record_writer
from prmflow.core.steps import CALCULATOR_NOTE, own_text, split_after, strip_blank_lines

SPLITS = ("train", "validation", "test")

LOGGED, HELD_OUT_SET = "prmflow.logged", "prmflow.set"
"""Keys in `Problem.extra`: the solutions that the user logged, and the extra held-out set that it belongs to."""
FROM_LOG = "prmflow.log"
"""A key in `Problem.extra` of a question from a log, which may stand inside an application's template."""
TASK = "prmflow.task"
"""A key in `Problem.extra`: the words that tell a log's task, where its question is a greeting or boilerplate."""
LOGGED_ID = "prmflow.logged_id"
"""A key in `Problem.extra`: a log's task or session id, which is its group unless it has a `group`."""
SOURCE = "source"
"""The column that says where a row of step labels is from."""

QUOTED_CHARACTERS = 100
ON_BUILTIN = "The sampled problems are prmflow's built-in word problems, so figures on them say little about your own."


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str
    """The gold answer, or empty where none is known. For code, the tests."""
    extra: dict[str, Any] = field(default_factory=dict, hash=False)
    """The source's other columns."""

    @cached_property
    def id(self) -> str:
        """Leaves out the answer, so that correcting one keeps the problem's samples."""
        return digest(self.question, self.extra[TASK]) if TASK in self.extra else self.question_id

    @cached_property
    def question_id(self) -> str:
        return digest(self.question)

    @property
    def quoted(self) -> str:
        """The start of the question in quotes, to identify the problem in a message."""
        asked = own_text(self.question)
        return repr(asked[:QUOTED_CHARACTERS] + ("..." if len(asked) > QUOTED_CHARACTERS else ""))

    @property
    def wording(self) -> list[str]:
        """The question's words and operators, with its numbers masked, and without any system prompt."""
        return self.extra.get(TASK) or wording_in(own_text(self.question))

    @property
    def worked_solution(self) -> str:
        """The source's reference solution, or empty."""
        steps, solution = self.extra.get("steps"), self.extra.get("solution")
        if isinstance(steps, list) and steps:
            return strip_blank_lines("\n".join(map(str, steps)))
        return strip_blank_lines(solution) if isinstance(solution, str) else ""

    @property
    def worked_steps(self) -> tuple[str, ...]:
        """The reference solution's lines, without calculator notes, which would give away a mutated result."""
        return tuple(split_after(CALCULATOR_NOTE.sub("", self.worked_solution) + "\n", "\n"))

    @property
    def group(self) -> str:
        """The user's name for problems that belong together, or empty."""
        return "" if (group := self.extra.get("group", self.extra.get(LOGGED_ID))) is None else str(group)

    @property
    def family(self) -> str:
        """A key shared by problems of one group, or else of one wording, which are not independent evidence."""
        return digest("family", self.group or self.wording)

    def place(self, purpose: str) -> float:
        """A uniform hash in [0, 1) for splitting and ordering. All problems of a family get the same value."""
        return int(digest(purpose, self.group or self.wording), 16) / 16**16


def wording_in(text: str) -> list[str]:
    return re.findall(r"\w+|[-+*/^=<>]", re.sub(r"\d+(?:[.,]\d+)*", "0", text.casefold()))


def count_logged(problems: Iterable[Problem]) -> int:
    return sum(len(problem.extra.get(LOGGED, [])) for problem in problems)


def write_problems(path: Path, problems: Iterable[Problem]) -> None:
    with record_writer(path, "problems") as write:
        for problem in problems:
            write(asdict(problem))


def read_problems(path: Path) -> list[Problem]:
    return list(read_lines(path, "problems", lambda line: Problem(**parse_record(line))))
