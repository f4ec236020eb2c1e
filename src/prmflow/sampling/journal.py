"""Everything ever sampled, in one journal per policy and problem.

DVC deletes a stage's outputs before it runs, so samples live outside them. A crash, a new problem or a corrected
answer then costs only what changed. Verdicts are not stored here: they depend on the gold answer and the grader.
"""

import json
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from prmflow.core.files import Record, check_format, digest, parse_record, write_text
from prmflow.core.problem import Problem
from prmflow.core.progress import note
from prmflow.core.steps import after_thinking
from prmflow.core.tree import Node, Rollout

FORMAT = 1
FIELDS = ("start", "visit", "steps", "end", "tokens", "one_step", "answer")
"""Only a plugin's samples have an `answer`: the one at which they were stopped."""
ROLLOUT = TypeAdapter(Rollout)
OPEN_BYTES = 2**29
"""The memory limit for cached journals. An evicted one is read from disk again when needed."""
STEP_BYTES, ENTRY_BYTES = 60, 400
"""Python's memory overhead for a string, and for a rollout or a journal."""

Draw = tuple[Node, int, bool]
"""A start, a visit, and whether a single step was asked for."""


class Journal:
    def __init__(
        self, root: Path | None, policy: str, max_tokens: int = 0, by_chat: bool = False, prompt: str | None = None
    ) -> None:
        """With no `root`, nothing is kept on disk. `by_chat` is for the replies of a chat API.

        `prompt` is the digest of a plugin's prompt. Its samples lie within the policy's folder, so that `prmflow gc`
        can spare them without the plugin's code.
        """
        self.policy, self._max_tokens, self._by_chat = f"{policy}/{prompt}" if prompt else policy, max_tokens, by_chat
        self._folder = root and root / digest(policy) / (prompt or "")
        self._is_plugins = prompt is not None
        self._journals: OrderedDict[str, dict[Draw, Rollout]] = OrderedDict()
        self._sizes, self._bytes = Counter[str](), 0

    def get(self, problem: Problem, draw: Draw) -> Rollout | None:
        return self._journal(problem).get(draw)

    def add(self, problem: Problem, rollouts: Iterable[Rollout]) -> None:
        """Stores this policy's new rollouts.

        One that was truncated by a server's context length is not stored, since another server could finish it.
        """
        journal, lines = self._journal(problem), []
        for rollout in rollouts:
            draw = (rollout.start, rollout.visit, rollout.one_step)
            is_cut_early = rollout.end == "cut" and rollout.tokens < self._max_tokens
            if rollout.policy == self.policy and draw not in journal and self._is_sample(rollout) and not is_cut_early:
                journal[draw] = replace(rollout, answer=rollout.answer if self._is_plugins else None, correct=None)
                lines.append(_line(journal[draw]))
                self._grow(problem, _size(rollout))
        if lines and (path := self._path(problem)):
            if not path.exists():
                write_text(path, self._header(problem))
            with path.open("a", encoding="utf-8") as file:
                file.write("".join(lines))
                file.flush()
                os.fsync(file.fileno())

    def discard(self, problem: Problem, draw: Draw) -> None:
        """Makes way for a new rollout. In the file, its line then overrides the earlier one."""
        del self._journal(problem)[draw]

    def adopt_unkeyed(self, answer: Callable[[Node], str | None]) -> None:
        """Takes the samples that an earlier release stored for this plugin, under no prompt, to be of this prompt.

        They do not say whether they were stopped at their `answer`, so each that has one is taken to have been.
        """
        for file in list(self._folder.parent.glob("*/*.jsonl")) if self._folder and self._is_plugins else []:
            try:
                problem = Problem(parse_record(file.read_bytes().partition(b"\n")[0])["question"], "")
            except (ValueError, KeyError, TypeError):
                continue
            self.add(problem, [replace(each, answer=answer(each.path)) for each in self._read(file, problem).values()])
            file.unlink()

    def _path(self, problem: Problem) -> Path | None:
        return self._folder and self._folder / problem.id[:2] / f"{problem.id}.jsonl"

    def _journal(self, problem: Problem) -> dict[Draw, Rollout]:
        if problem.id not in self._journals:
            path = self._path(problem)
            journal = self._journals[problem.id] = self._read(path, problem) if path and path.exists() else {}
            self._grow(problem, ENTRY_BYTES + sum(map(_size, journal.values())))
        self._journals.move_to_end(problem.id)
        return self._journals[problem.id]

    def _grow(self, problem: Problem, size: int) -> None:
        """Adds `size` to the problem's journal, and evicts the least recently used others while over the limit."""
        self._sizes[problem.id] += size
        self._bytes += size
        while self._bytes > OPEN_BYTES and len(self._journals) > 1:
            oldest, _ = self._journals.popitem(last=False)
            self._bytes -= self._sizes.pop(oldest)

    def _read(self, path: Path, problem: Problem) -> dict[Draw, Rollout]:
        """Lines that a crash cut short or that are damaged are dropped from the file, and sampled again."""
        *lines, torn = path.read_bytes().split(b"\n")
        journal, damaged = {}, []
        for number, line in enumerate(lines, start=1):
            try:
                fields = dict(parse_record(line))
                if number == 1:
                    check_format(path, fields["format"], FORMAT)
                elif self._is_sample(rollout := _stored(fields, self.policy)):
                    journal[rollout.start, rollout.visit, rollout.one_step] = rollout
            except (ValueError, KeyError, TypeError):
                damaged.append(number)
        if damaged:
            note(f"warning: {path} is damaged from line {damaged[0]}. What was on its bad lines is sampled again.")
        if damaged or torn or not lines:
            write_text(path, self._header(problem) + "".join(map(_line, journal.values())))
        return journal

    def _header(self, problem: Problem) -> str:
        header = {"kind": "samples", "format": FORMAT, "policy": self.policy, "question": problem.question}
        return json.dumps(header) + "\n"

    def _is_sample(self, rollout: Rollout) -> bool:
        """False for a failed request, which journals from earlier releases may hold."""
        text = "".join(rollout.steps)
        content = after_thinking(text) if rollout.end == "finished" else text
        return not rollout.is_empty and bool(content.strip() or not self._by_chat)


def _line(rollout: Rollout) -> str:
    return json.dumps({name: value for name in FIELDS if (value := getattr(rollout, name)) is not None}) + "\n"


def _stored(fields: Record, policy: str) -> Rollout:
    return ROLLOUT.validate_python({name: fields[name] for name in FIELDS if name in fields} | {"policy": policy})


def _size(rollout: Rollout) -> int:
    return ENTRY_BYTES + sum(STEP_BYTES + len(step) for step in rollout.path)
