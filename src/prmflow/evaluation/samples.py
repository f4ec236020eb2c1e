"""Held-out samples with their step scores: all that reranking and the gate need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json, to_json

from prmflow.core.files import Record, read_lines, record_writer
from prmflow.core.problem import Problem
from prmflow.reward.scores import ScoringConfig, StepProbabilities

NO_ANSWER = -1
Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Sample:
    vote: int | None
    """Equivalent answers share a number. A sample with no answer uses up its place, and cannot be picked."""
    correct: bool
    tokens: int
    scores: list[float]
    """Each step's chance of being positive. Empty where there is no answer."""
    neutral: list[float] = field(default_factory=list)

    def step_scores(self, scoring: ScoringConfig) -> list[float]:
        return scoring.step_scores(StepProbabilities(self.scores, self.neutral))

    def score(self, scoring: ScoringConfig) -> float:
        return scoring.aggregate(self.step_scores(scoring))


class ProblemSamples:
    """One problem's samples, as columns. The papers draw a million, whose scores as lists would fill the memory."""

    def __init__(
        self, id: str, samples: Sequence[Sample], past_context: int = 0, family: str = "", columns: Record | None = None
    ) -> None:
        self.id, self.past_context, self.family = id, past_context, family or id
        self.columns = columns or {}
        self.votes = np.array([NO_ANSWER if each.vote is None else each.vote for each in samples], np.int32)
        self.correct = np.array([each.correct for each in samples], bool)
        self.tokens = np.array([each.tokens for each in samples], np.int32)
        self.steps = np.array([len(each.scores) for each in samples], np.int32)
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
        rows = zip(self.votes.tolist(), self.correct.tolist(), self.tokens.tolist(), spans, strict=True)
        return [
            Sample(None if vote == NO_ANSWER else vote, correct, tokens, positive[start:end], neutral[start:end])
            for vote, correct, tokens, (start, end) in rows
        ]

    @property
    def is_scored(self) -> NDArray[np.bool_]:
        return self.steps > 0

    def scores(self, scoring: ScoringConfig, aggregation: str | None = None) -> Floats:
        """Each solution's, or 0 where it has no scored step."""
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
        return scores

    def right_and_wrong(self, scoring: ScoringConfig, aggregation: str | None = None) -> tuple[Floats, Floats]:
        """The scores of the right solutions, and those of the wrong ones that state an answer."""
        scores = self.scores(scoring, aggregation)
        return scores[self.is_scored & self.correct], scores[self.is_scored & ~self.correct]


def write_samples(path: Path, problems: Iterable[ProblemSamples]) -> None:
    # The file is nearly all floats, which pydantic writes and reads several times as fast as `json` does.
    with record_writer(path, "scores", to_line=lambda record: to_json(record).decode()) as write:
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

    return list(read_lines(path, "scores", parse))
