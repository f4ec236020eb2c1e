"""The bodies of requests and replies."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from prmflow.core.steps import MAX_STEPS

MAX_CANDIDATES = 256


def _is_text(text: str) -> str:
    text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return text


Text = Annotated[str, AfterValidator(_is_text)]
Question = Annotated[Text, Field(pattern=r"\S", examples=["What is 2 + 3 * 4?"])]
Steps = Annotated[
    list[Text],
    # Stops at the first invalid step, since a body can hold a quarter of a million.
    Field(min_length=1, max_length=MAX_STEPS, fail_fast=True, examples=[["3 * 4 = 12.", "2 + 12 = 14."]]),
]


class Body(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class ScoreRequest(Body):
    problem: Question
    steps: Steps


class RerankRequest(Body):
    problem: Question
    candidates: Annotated[list[Steps], Field(min_length=1, max_length=MAX_CANDIDATES)]
    """Solutions, each as its steps."""


class ProbabilitiesRequest(Body):
    solutions: Annotated[list[ScoreRequest], Field(max_length=MAX_CANDIDATES)]


class StepScores(Body):
    scores: list[float]
    """The score of each step, from 0 to 1."""
    score: float
    """The score of the whole solution."""
    first_error: int
    """The first step under the model's threshold, counted from 0, or -1."""
    ratings: list[int]
    """Each step's class: -1, 0 for neutral, or 1."""


class Named(Body):
    model: str
    version: int | None
    """The registered version that answered. Null for a folder or a Hub name."""


class ScoreReply(StepScores, Named):
    pass


class Ranked(StepScores):
    index: int
    """The candidate's index in the request."""


class RerankReply(Named):
    best: int
    """The index of the candidate with the highest score."""
    ranking: list[Ranked]
    """The candidates, best first."""


class Probabilities(Body):
    positive: list[float]
    """For each step, the probability that it is right."""
    neutral: list[float]
    """The same for the neutral class. Empty unless the model has three classes."""


class ProbabilitiesReply(Named):
    scoring: dict[str, Any]
    """The model's prmflow.json: its aggregation, its threshold and how it counts neutral steps."""
    probabilities: list[Probabilities]


class Health(Named):
    status: str
    """`ok`, or `failing` with status 503 when the model cannot score."""
    batches: int
    """The number of batches scored since the server started."""
