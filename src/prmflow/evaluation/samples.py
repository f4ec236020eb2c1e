"""Held-out samples with their step scores: all that reranking and the gate need."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json, to_json

from prmflow.core.files import Record, read_lines, record_writer
from prmflow.core.problem import Problem
from prmflow.evaluation.intervals import Floats
from prmflow.model.scores import ScoringConfig, StepProbabilities, solution_score, veto

SCORES_FORMAT = 3
NO_ANSWER = -1


@dataclass(frozen=True, slots=True)
class Sample:
    vote: int | None
    """Equivalent answers share a number. A sample with no answer uses up its place, and cannot be picked."""
    correct: bool
    tokens: int
    scores: list[float]
    """Each step's chance of being positive. Empty where there is no answer."""
    neutral: list[float] = field(default_factory=list)
    unread: int = 0
    """How many of its last steps lie past the model's context. They stand in `scores` as 0."""
    finished: float | None = None

    def step_scores(self, scoring: ScoringConfig) -> list[float]:
        """Of the steps that were read."""
        return scoring.step_scores(StepProbabilities(self.scores, self.neutral))[: len(self.scores) - self.unread]

    def score(self, scoring: ScoringConfig) -> float | None:
        return solution_score(self.step_scores(scoring), scoring.aggregation, self.unread, self.finished)


class ProblemSamples:
    """One problem's samples, as columns. The papers draw a million, whose scores as lists would fill the memory."""

    def __init__(self, id: str, samples: Sequence[Sample], family: str = "", columns: Record | None = None) -> None:
        self.id, self.family, self.columns = id, family or id, columns or {}
        self.votes = np.array([NO_ANSWER if each.vote is None else each.vote for each in samples], np.int32)
        self.correct = np.array([each.correct for each in samples], bool)
        self.tokens = np.array([each.tokens for each in samples], np.int32)
        self.steps = np.array([len(each.scores) for each in samples], np.int32)
        self._unread = np.array([each.unread for each in samples], np.int32)
        self._finished = np.array([each.finished for each in samples], float)  # None becomes NaN.
        self._positive = np.fromiter(chain.from_iterable(each.scores for each in samples), float)
        has_neutral = any(each.neutral for each in samples)
        neutral = (each.neutral or [0.0] * len(each.scores) for each in samples if has_neutral)
        self._neutral = np.fromiter(chain.from_iterable(neutral), float)

    def __len__(self) -> int:
        return len(self.votes)

    @property
    def samples(self) -> list[Sample]:
        """Built anew on each call."""
        positive, neutral = self._positive.tolist(), self._neutral.tolist()
        spans = pairwise([0, *self.steps.cumsum().tolist()])
        votes = [None if vote == NO_ANSWER else vote for vote in self.votes.tolist()]
        rows = zip(votes, self.correct.tolist(), self.tokens.tolist(), spans, self._unread.tolist(), strict=True)
        endings = [None if math.isnan(each) else each for each in self._finished.tolist()]
        return [
            Sample(vote, correct, tokens, positive[start:end], neutral[start:end], unread, finished)
            for (vote, correct, tokens, (start, end), unread), finished in zip(rows, endings, strict=True)
        ]

    @property
    def is_scored(self) -> NDArray[np.bool_]:
        """It has a place in a ranking, which is the last if it was not read to its end."""
        return self.steps > 0

    @property
    def is_read(self) -> NDArray[np.bool_]:
        """It has a score as a whole."""
        return np.asarray(self.is_scored & (self._unread == 0))

    @property
    def past_context(self) -> int:
        return int(np.count_nonzero(self._unread))

    def scores(self, scoring: ScoringConfig, aggregation: str | None = None) -> Floats:
        """Each solution's `solution_score`, or 0 where it has none. With an `aggregation`, that of its steps alone."""
        each_step, scores = self._positive, np.zeros(len(self))
        if len(self._neutral) and scoring.neutral == "positive":
            each_step = np.minimum(self._positive + self._neutral, 1)
        steps, ends = self.steps[self.is_scored], self.steps.cumsum()[self.is_scored]
        match aggregation or scoring.aggregation:
            case "last":
                scores[self.is_scored] = each_step[ends - 1]
            case "min":
                scores[self.is_scored] = np.minimum.reduceat(each_step, ends - steps)
            case "product":
                scores[self.is_scored] = np.multiply.reduceat(each_step, ends - steps)
            case "mean":
                scores[self.is_scored] = np.add.reduceat(each_step, ends - steps) / steps
        if not aggregation:
            scores *= veto(np.nan_to_num(self._finished, nan=1.0))
        return np.where(self.is_read, scores, 0.0)

    def right_and_wrong(self, scoring: ScoringConfig, aggregation: str | None = None) -> tuple[Floats, Floats]:
        """The scores of the right solutions, and those of the wrong ones that state an answer."""
        scores = self.scores(scoring, aggregation)
        return scores[self.is_scored & self.correct], scores[self.is_scored & ~self.correct]


def write_samples(path: Path, problems: Iterable[ProblemSamples]) -> None:
    # The file is nearly all floats, which pydantic writes and reads several times as fast as `json` does.
    with record_writer(path, "scores", SCORES_FORMAT, to_line=lambda record: to_json(record).decode()) as write:
        for problem in problems:
            samples = [{name: getattr(each, name) for name in Sample.__slots__} for each in problem.samples]
            write({"id": problem.id, "samples": samples})


def read_samples(path: Path, problems: Iterable[Problem] = ()) -> list[ProblemSamples]:
    """Intervals need the families and slices the columns, which only `problems` has."""
    known = {problem.id: problem for problem in problems}

    def parse(line: str) -> ProblemSamples:
        record = from_json(line)
        samples = [Sample(**sample) for sample in record["samples"]]
        if problem := known.get(record["id"]):
            return ProblemSamples(problem.id, samples, family=problem.family, columns=problem.extra)
        return ProblemSamples(record["id"], samples)

    return list(read_lines(path, "scores", parse, SCORES_FORMAT))
