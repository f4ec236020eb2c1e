"""prmflow.json: how a model's input is laid out and its output is read. It travels with the weights."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

from prmflow.files import read_json, write_json

CARD_FILE = "prmflow.json"

AGGREGATIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "last": lambda scores: scores[-1],
    "min": min,
    "product": math.prod,
    "mean": statistics.fmean,
}


class Chances(NamedTuple):
    """What the network says of each step, before any choice of how to read it."""

    positive: list[float]
    neutral: list[float]
    """Empty unless the model has three classes."""


@dataclass(frozen=True)
class Scored:
    """A reward model's reading of one solution."""

    scores: list[float]
    """One for each step, in [0, 1]."""
    score: float
    """Of the whole solution."""
    first_error: int
    """The first step that scores under the model's threshold, counted from 0, or -1."""
    ratings: list[int]
    """Each step's likeliest class: -1, 0 for neutral, or 1. With no classes, -1 is a score under the threshold."""


@dataclass(frozen=True)
class Card:
    view: str = "full"
    aggregation: str = "last"
    threshold: float = 0.5
    neutral: str = "positive"
    thinking: str = "scored"
    keeps_indentation: bool = False

    def step_scores(self, chances: Chances) -> list[float]:
        if self.neutral == "negative" or not chances.neutral:
            return chances.positive
        return [min(positive + neutral, 1.0) for positive, neutral in zip(*chances, strict=True)]

    def aggregate(self, scores: Sequence[float]) -> float:
        return AGGREGATIONS[self.aggregation](scores) if scores else 0.0

    def first_error(self, scores: Sequence[float]) -> int:
        return next((index for index, score in enumerate(scores) if score < self.threshold), -1)

    def read(self, chances: Chances) -> Scored:
        scores = self.step_scores(chances)
        if chances.neutral:
            ratings = [max((1 - a - b, -1), (b, 0), (a, 1))[1] for a, b in zip(*chances, strict=True)]
        else:
            ratings = [-1 if score < self.threshold else 1 for score in scores]
        return Scored(scores, self.aggregate(scores), self.first_error(scores), ratings)

    def save(self, folder: Path) -> None:
        write_json(folder / CARD_FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**read_json(folder / CARD_FILE))
