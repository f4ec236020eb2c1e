"""Everything ever sampled, in one journal per policy and problem.

DVC deletes a stage's outputs before it runs, so samples live outside them. A crash, a new problem or a corrected
answer then costs only what changed. Verdicts are not stored here: they depend on the gold answer and the grader.
"""

import json
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from prmflow.files import check_format, digest, write_text
from prmflow.problem import Problem
from prmflow.tree import Node, Rollout

FORMAT = 1
FIELDS = ("start", "visit", "steps", "end", "tokens", "one_step")
OPEN_BYTES = 2**29
"""The most memory that open journals take. One that was closed is read again when it is needed."""
STEP_BYTES, ENTRY_BYTES = 60, 400
"""What Python takes for a string, and for a rollout or a journal, besides the text."""

Draw = tuple[Node, int, bool]
"""A start, a visit, and whether a single step was asked for."""


class SampleStore:
    def __init__(self, root: Path | None, policy: str) -> None:
        """With no `root`, nothing is kept on disk."""
        self.policy = policy
        self._folder = root and root / digest(policy)
        self._journals: OrderedDict[str, dict[Draw, Rollout]] = OrderedDict()
        self._sizes, self._bytes = Counter[str](), 0

    def get(self, problem: Problem, draw: Draw) -> Rollout | None:
        return self._journal(problem).get(draw)

    def add(self, problem: Problem, rollouts: Iterable[Rollout]) -> None:
        """Keeps the rollouts of this store's policy that it does not have yet."""
        journal, lines = self._journal(problem), []
        for rollout in rollouts:
            draw = (rollout.start, rollout.visit, rollout.one_step)
            if rollout.policy == self.policy and draw not in journal:
                journal[draw] = replace(rollout, answer=None, correct=None)
                lines.append(json.dumps({name: getattr(rollout, name) for name in FIELDS}) + "\n")
                self._grow(problem, _size(rollout))
        if lines and (path := self._path(problem)):
            if not path.exists():
                header = {"kind": "samples", "format": FORMAT, "policy": self.policy, "question": problem.question}
                write_text(path, json.dumps(header) + "\n")
            with path.open("a", encoding="utf-8") as file:
                file.write("".join(lines))

    def _path(self, problem: Problem) -> Path | None:
        return self._folder and self._folder / problem.id[:2] / f"{problem.id}.jsonl"

    def _journal(self, problem: Problem) -> dict[Draw, Rollout]:
        if problem.id not in self._journals:
            path = self._path(problem)
            journal = self._journals[problem.id] = self._read(path) if path and path.exists() else {}
            self._grow(problem, ENTRY_BYTES + sum(map(_size, journal.values())))
        self._journals.move_to_end(problem.id)
        return self._journals[problem.id]

    def _grow(self, problem: Problem, size: int) -> None:
        """`problem`'s journal is the newest, and stays open."""
        self._sizes[problem.id] += size
        self._bytes += size
        while self._bytes > OPEN_BYTES and len(self._journals) > 1:
            oldest, _ = self._journals.popitem(last=False)
            self._bytes -= self._sizes.pop(oldest)

    def _read(self, path: Path) -> dict[Draw, Rollout]:
        *lines, torn = path.read_text(encoding="utf-8").split("\n")
        if not lines:
            path.unlink()
            return {}
        check_format(path, json.loads(lines[0]).get("format"), FORMAT)
        if torn:  # A crash cut the last write short. That one rollout is sampled again.
            write_text(path, "".join(f"{line}\n" for line in lines))
        journal = {}
        for fields in map(json.loads, lines[1:]):
            rollout = Rollout(tuple(fields.pop("start")), tuple(fields.pop("steps")), policy=self.policy, **fields)
            journal[rollout.start, rollout.visit, rollout.one_step] = rollout
        return journal


def _size(rollout: Rollout) -> int:
    return ENTRY_BYTES + sum(STEP_BYTES + len(step) for step in rollout.path)
