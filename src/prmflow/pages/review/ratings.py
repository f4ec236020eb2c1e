"""reviews.jsonl: a row for each solution, with a rating or null for each of its steps.

The file is the only state. Each change reads it again under a lock, and keeps the lines that it does not touch as they
are, so that other tabs, other processes and edits by hand lose nothing.
"""

import errno
import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock, Timeout

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError, RunError
from prmflow.core.files import Record, atomic_write, check_format, flush_to_disk
from prmflow.core.problem import SOURCE, Problem
from prmflow.core.tree import REVIEW, Node, step_id
from prmflow.data.logs import REVIEWS_FORMAT
from prmflow.data.outcomes import NEUTRAL, RATINGS
from prmflow.data.records import open_text
from prmflow.workspace.dvc.internals import is_in_use
from prmflow.workspace.folder import Workspace

FILE_NAME = "reviews.jsonl"
LOCK_SECONDS = 10

Rating = Literal["right", "neutral", "wrong"]


class DataInUseError(RunError):
    pass


class ChangedError(RunError):
    def __init__(self, current: Rating | None) -> None:
        super().__init__(f"It was changed elsewhere meanwhile, and is now {current or 'not rated'}.")
        self.current = current


@dataclass(frozen=True)
class Solution:
    problem: Problem
    steps: Node

    @cached_property
    def id(self) -> str:
        return step_id(self.problem, self.steps)

    @cached_property
    def step_ids(self) -> list[str]:
        """Solutions that begin alike share these, and so share their ratings."""
        return [step_id(self.problem, self.steps[:depth]) for depth in range(1, len(self.steps) + 1)]


@dataclass(frozen=True)
class Review:
    """One line of the file."""

    line: str
    solution: Solution
    ratings: tuple[Rating | None, ...]

    @cached_property
    def rated(self) -> dict[str, Rating]:
        return {step: rating for step, rating in zip(self.solution.step_ids, self.ratings, strict=True) if rating}

    def with_rating(self, index: int, rating: Rating | None) -> "Review":
        fields = json.loads(self.line)
        fields["labels"][index] = rating
        return _parse(json.dumps(fields))


def ratings_in(reviews: Iterable[Review]) -> dict[str, Rating]:
    """By step id. As in prepare, a later row wins."""
    return {step: rating for review in reviews for step, rating in review.rated.items()}


@dataclass(frozen=True)
class ReviewFile:
    path: Path
    encoding: str | None
    workspace: Workspace

    @classmethod
    def of(cls, workspace: Workspace, params: PrepareParams) -> Self:
        folder = workspace.root / params.data
        if not folder.is_dir():
            found = "a single file" if folder.exists() else "missing"
            raise InputError(
                f"prepare.data is {params.data}, which is {found}, so no run would read a file of reviews. Put the "
                "data into a folder, such as data, and set prepare.data in params.yaml to that folder."
            )
        return cls(folder / FILE_NAME, params.encoding, workspace)

    def read(self) -> list[Review]:
        try:
            with open_text(self.path, self.encoding) as file:
                lines = file.read().split("\n")
        except FileNotFoundError:
            return []
        reviews = []
        for number, line in enumerate(lines, start=1):
            try:
                if line.strip():
                    reviews.append(_parse(line))
            except (ValueError, RecursionError, InputError) as error:
                cause = f"not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
                raise InputError(
                    f"{self.path}, line {number}: {str(cause).rstrip('.')}. Fix or remove that line. The file is left "
                    "as it is."
                ) from None
        return reviews

    def rate(
        self, solution: Solution, index: int, rating: Rating | None, replaces: Rating | Literal["any"] | None = "any"
    ) -> None:
        """Returns once the rating is on disk. None is no rating. A rating other than `replaces` is kept."""
        self.workspace.state.mkdir(exist_ok=True)
        try:
            with FileLock(self.workspace.state / "reviews.lock", timeout=LOCK_SECONDS):
                reviews = self.read()
                current = ratings_in(reviews).get(solution.step_ids[index])
                if current == rating:
                    return
                if replaces not in ("any", current):
                    raise ChangedError(current)
                self._write(_with_rating(reviews, solution, index, rating))
        except Timeout:
            raise RunError(f"Another `prmflow review` is stuck in writing {self.path}. Stop it.") from None

    def _write(self, reviews: list[Review]) -> None:
        # The prepare stage fails if the data changes under it, and DVC would record a rating that it had not read.
        if is_in_use(self.workspace.root, self.path):
            raise DataInUseError("A run is reading the data. Keep rating: this page saves as soon as it has finished.")
        if not reviews:  # prepare refuses data that is only an empty file.
            self.path.unlink()
        else:
            content = "".join(f"{review.line}\n" for review in reviews).encode(self.encoding or "utf-8")
            self._replace(content)
        flush_to_disk(self.path.parent)

    def _replace(self, content: bytes) -> None:
        """The draft is made outside the data folder, where DVC would hash it, unless that is on another disk."""
        with atomic_write(staged := self.workspace.state / FILE_NAME) as draft:
            draft.write_bytes(content)
            if self.path.exists():
                shutil.copymode(self.path, draft)
        try:
            staged.replace(self.path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with atomic_write(self.path) as draft:
                shutil.move(staged, draft)


def _with_rating(reviews: list[Review], solution: Solution, index: int, rating: Rating | None) -> list[Review]:
    """Changes every row that rates the step, so that no two rows disagree. Rows left with no rating are dropped."""
    step = solution.step_ids[index]
    holders = [place for place, review in enumerate(reviews) if step in review.rated]
    holders = holders or [place for place, review in enumerate(reviews) if review.solution.id == solution.id][-1:]
    if not holders:
        fields = {"problem": solution.problem.question, "steps": solution.steps, "labels": [None] * len(solution.steps)}
        holders = [len(reviews)]
        reviews = [*reviews, _parse(json.dumps({"format": REVIEWS_FORMAT, SOURCE: REVIEW} | fields))]
    changed = (
        review.with_rating(index, rating) if place in holders else review for place, review in enumerate(reviews)
    )
    return [review for review in changed if review.rated]


@lru_cache(maxsize=2**14)
def _parse(line: str) -> Review:
    fields: Record = json.loads(line)
    if not isinstance(fields, dict) or fields.get(SOURCE) != REVIEW:
        raise ValueError(f'a row without "{SOURCE}": "{REVIEW}", which belongs in another file')
    check_format("this row", fields.get("format", REVIEWS_FORMAT), REVIEWS_FORMAT)
    problem, steps, labels = (fields.get(name) for name in ("problem", "steps", "labels"))
    if not isinstance(problem, str) or not problem.strip():
        raise ValueError("no `problem` that is a question as a string")
    if not isinstance(steps, list) or not steps or not all(isinstance(step, str) for step in steps):
        raise ValueError("no `steps` that are a list of strings")
    if not isinstance(labels, list) or len(labels) != len(steps):
        raise ValueError(f"`labels` that are not a list with one for each of the {len(steps)} steps")
    return Review(line, Solution(Problem(problem, ""), tuple(steps)), tuple(map(_rating, labels)))


def _rating(label: object) -> Rating | None:
    if label is None:
        return None
    if (word := str(label).strip().lower()) == NEUTRAL:
        return "neutral"
    if word not in RATINGS:
        raise ValueError(f"a label {label!r:.20}, which is not right, neutral, wrong or null")
    return "right" if RATINGS[word] else "wrong"
