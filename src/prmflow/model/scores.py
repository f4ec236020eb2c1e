"""Scores, and the scoring config (prmflow.json) that is saved with a model's weights and says how to read them.

A solution that is too long for the model gets scores for the steps that fit, and none as a whole.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from prmflow.core.files import Record, read_json, write_json
from prmflow.core.progress import counted
from prmflow.core.splitter import Splitter
from prmflow.core.steps import own_text

SCORING_FILE = "prmflow.json"
SCORING_FORMAT = 7
"""Each format has only added fields, whose defaults are what earlier ones meant."""
THRESHOLD_ROUNDING = 1e-5

Solution = tuple[str, Sequence[str]]
"""A question and its steps."""
Chance = TypeVar("Chance", float, Any)
"""One, or an array of them."""

AGGREGATIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "last": lambda scores: scores[-1],
    "min": min,
    "product": math.prod,
    "mean": statistics.fmean,
}
DECIDED_BY_AN_ERROR = ("min", "product")
"""Under these, no later step can make up for a wrong one."""


class StepProbabilities(NamedTuple):
    """The model's raw probabilities for each step, before any threshold or aggregation."""

    positive: list[float]
    neutral: list[float]
    """Empty unless the model has three classes."""
    finished: float | None = None
    """The chance that the last step that was read ends with an answer. None if the model has no such output."""

    def after(self, steps: int) -> Self:
        return self._replace(positive=self.positive[steps:], neutral=self.neutral[steps:])

    def padded(self, steps: int, probability: float) -> Self:
        """With `probability` for each of the `steps` that was not read."""
        unread = steps - len(self.positive)
        neutral = self.neutral and self.neutral + [0.0] * unread
        return self._replace(positive=self.positive + [probability] * unread, neutral=neutral)


@dataclass(frozen=True)
class Scored:
    """A reward model's scores for one solution."""

    scores: list[float]
    """The score of each step that was read, in [0, 1]."""
    score: float | None
    """The score of the whole solution. None if the model could not read it to its end."""
    first_error: int
    """The index (from 0) of the first of those steps that scores under the model's threshold, or -1."""
    ratings: list[int]
    """Each step's class: -1 (wrong), 0 (neutral) or 1. A binary model gives -1 to a score under the threshold."""
    finished: float | None = field(default=None, kw_only=True)
    """The chance that it ends with an answer. None if the model has no such output, or did not read to the end."""


@dataclass(frozen=True)
class Framing:
    """The text around a problem and its steps. It may hold special tokens."""

    opening: str
    before_steps: str
    question: str
    """Appended after each step, on a branch that later steps do not see."""


@dataclass(frozen=True)
class Surprise:
    """The part of a token's logit that comes from how unexpected the token is."""

    tokens: tuple[int, ...]
    """The model's outputs after the first are the language model's logits for these."""
    weight: float


@dataclass(frozen=True)
class ScoringConfig:
    view: str = "full"
    aggregation: str = "last"
    threshold: float = 0.5
    neutral: str = "positive"
    thinking: str = "scored"
    keeps_indentation: bool = False
    readout: str | None = None
    """For a frozen backbone's head: `tokens` multiplies the chances of a step's tokens, and others average logits.

    None reads a step's last token.
    """
    prompt: Framing | None = None
    precision: str | None = None
    """The default precision for scoring."""
    steps: str | None = None
    """The rule that cut the training responses into steps. Models of formats 1 and 2 did not save it."""
    step_pattern: str | None = None
    by_sentence: bool = False
    """Whether the model reads each sentence on a line of its own, and a step is right if all of its are."""
    has_finished: bool = False
    """Whether the model's last output is `finished`."""
    surprise: Surprise | None = None
    has_spare: bool = False
    """Whether the model's last output means nothing, and only keeps it from loading as a model with one output."""
    domain: str | None = None
    """That of its training, which says how its answers are graded. Models before format 7 did not save it."""

    @property
    def next_tokens(self) -> tuple[int, ...]:
        return self.surprise.tokens if self.surprise else ()

    @property
    def splitter(self) -> Splitter:
        steps = self.steps or ("statement" if self.keeps_indentation else "line")
        return Splitter(steps, self.step_pattern, self.thinking)

    @property
    def split(self) -> Splitter:
        """Gives the steps to score. Overlong ones are cut further, so labels that go by `splitter` may not fit them."""
        return replace(self.splitter, cuts_overlong=self.by_sentence)

    def step_scores(self, probabilities: StepProbabilities) -> list[float]:
        if self.neutral == "negative" or not probabilities.neutral:
            return probabilities.positive
        return [min(positive + neutral, 1.0) for positive, neutral in zip(*probabilities[:2], strict=True)]

    def first_error(self, scores: Sequence[float]) -> int:
        return next((index for index, score in enumerate(scores) if score < self.threshold), -1)

    def read(self, probabilities: StepProbabilities, steps: int | None = None, is_whole: bool = False) -> Scored:
        """Give the solution's number of `steps` wherever the model may have stopped at its context.

        `finished` counts only in the score of a reply that `is_whole`.
        """
        scores = self.step_scores(probabilities)
        unread = steps - len(scores) if steps else 0
        finished = None if unread else probabilities.finished
        score = solution_score(scores, self.aggregation, unread, finished if is_whole else None)
        if probabilities.neutral:
            ratings = [max((1 - a - b, -1), (b, 0), (a, 1))[1] for a, b in zip(*probabilities[:2], strict=True)]
        else:
            ratings = [-1 if score < self.threshold else 1 for score in scores]
        return Scored(scores, score, self.first_error(scores), ratings, finished=finished)

    def matches(self, other: Self) -> bool:
        """Calibrating the same weights on another processor moves the threshold by a rounding error."""
        is_close = math.isclose(self.threshold, other.threshold, abs_tol=THRESHOLD_ROUNDING)
        return is_close and replace(other, threshold=self.threshold, domain=self.domain) == self

    def to_record(self) -> Record:
        return asdict(self)

    @classmethod
    def from_record(cls, record: Record) -> Self:
        fields: Record = record | {"prompt": Framing(**record["prompt"]) if record.get("prompt") else None}
        if surprise := record.get("surprise"):
            fields["surprise"] = Surprise(tuple(surprise["tokens"]), surprise["weight"])
        return cls(**fields)

    def save(self, folder: Path) -> None:
        write_json(folder / SCORING_FILE, self.to_record(), SCORING_FORMAT)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.from_record(read_json(folder / SCORING_FILE, SCORING_FORMAT))


class Scorer(Protocol):
    """What annotators and searches call."""

    async def score(self, question: str, steps: Sequence[str]) -> Scored: ...


class Backend(Protocol):
    """What computes the probabilities, behind a `Batcher`."""

    @property
    def scoring(self) -> ScoringConfig: ...

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        """Scores one batch. An `InputError` means that one of the solutions cannot be scored."""


def solution_score(
    scores: Sequence[float], aggregation: str, unread: int = 0, finished: float | None = None
) -> float | None:
    """Give `finished` for a whole reply, and not for what may be a beginning.

    None if any step was not read, since the ending may be wrong. Whatever ranks or rewards takes that as 0.
    """
    if unread:
        return None
    return AGGREGATIONS[aggregation](scores) * (1.0 if finished is None else veto(finished)) if scores else 0.0


def veto(finished: Chance) -> Chance:
    """The share of its score that a reply keeps. Mild doubt costs little, since it is mostly about a writer's style."""
    return 1 - (1 - finished) ** 2


def result_of(
    steps: Sequence[str],
    probabilities: StepProbabilities,
    scoring: ScoringConfig,
    is_whole: bool,
    turns: Mapping[int, range] | None = None,
) -> Record:
    """A solution's scores as a user gets them. `turns` has the steps of each message of a chat."""
    texts, read = [own_text(step) for step in steps], len(probabilities.positive)
    scored = scoring.read(probabilities, len(steps), is_whole)
    result = {"steps": texts[:read]} | asdict(scored) | {"unscored": texts[read:]}
    if turns is not None:
        result["turns"] = [
            {
                "message": message,
                "score": solution_score(scored.scores[own.start : own.stop], scoring.aggregation, own.stop > read),
            }
            for message, own in turns.items()
        ]
    return result


def longer_than_context(count: int, things: str = "solutions") -> str:
    return f"{counted(count, things)} {'is' if count == 1 else 'are'} longer than the reward model's context."
