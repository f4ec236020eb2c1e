"""The bodies of requests and replies."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from prmflow.core.steps import MOST_STEPS

MOST_CANDIDATES = 256


def _is_text(text: str) -> str:
    text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return text


Text = Annotated[str, AfterValidator(_is_text)]
Question = Annotated[Text, Field(pattern=r"\S", examples=["What is 2 + 3 * 4?"])]
Steps = Annotated[
    list[Text],
    # Past the first bad step none is looked at: a body can hold a quarter of a million.
    Field(min_length=1, max_length=MOST_STEPS, fail_fast=True, examples=[["3 * 4 = 12.", "2 + 12 = 14."]]),
]


class Body(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class ScoreRequest(Body):
    problem: Question
    steps: Steps


class RerankRequest(Body):
    problem: Question
    candidates: Annotated[list[Steps], Field(min_length=1, max_length=MOST_CANDIDATES)]
    """Solutions, each as its steps."""


class StepScores(Body):
    scores: list[float]
    """One for each step, from 0 to 1."""
    score: float
    """Of the whole solution."""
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
    """Its place among the request's candidates."""


class RerankReply(Named):
    best: int
    """The index of the candidate with the highest score."""
    ranking: list[Ranked]
    """The best first."""


class Health(Named):
    status: str
    """`ok`, or `failing` with status 503 when the model cannot score."""
    batches: int
    """Scored since the server started."""
