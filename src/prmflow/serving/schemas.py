"""The bodies of prmflow's own routes, with OpenRLHF's reward, and the solutions that each request holds."""

import unicodedata
from collections.abc import Callable
from itertools import chain, repeat
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, WrapValidator, model_validator

from prmflow.core.steps import MAX_STEPS, with_context, without_mark
from prmflow.data.chat.conversation import locate
from prmflow.data.chat.transcripts import read_rollout, split_marks
from prmflow.model.scores import Solution
from prmflow.serving.host import Unsplit

MAX_CANDIDATES = 256


def _is_text(text: str) -> str:
    text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return without_mark(text)


Text = Annotated[str, AfterValidator(_is_text)]
Question = Annotated[Text, Field(pattern=r"\S", examples=["What is 2 + 3 * 4?"])]
Steps = Annotated[
    list[Text],
    # Stops at the first invalid step, since a body can hold a quarter of a million.
    Field(min_length=1, max_length=MAX_STEPS, fail_fast=True, examples=[["3 * 4 = 12.", "2 + 12 = 14."]]),
]
Message = dict[str, Any]
Messages = Annotated[list[Message], Field(min_length=1, max_length=4 * MAX_STEPS, fail_fast=True)]


def _unless_unsplit(candidate: Any, as_steps: Callable[[Any], Any]) -> Any:
    """A plain union would answer one bad step with an error for each of its kinds."""
    first = candidate[0] if isinstance(candidate, list) and candidate else None
    return candidate if isinstance(candidate, str | dict) or isinstance(first, dict) else as_steps(candidate)


Candidate = Annotated[Steps, WrapValidator(_unless_unsplit, json_schema_input_type=Steps | str | Message | Messages)]


class Body(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Asking(Body):
    problem: Question | None = None
    messages: Messages | None = None
    """A chat, in place of `problem`."""
    system: Text | list[Message] | None = None
    """The system prompt, where it is not among the messages."""
    tools: list[Message] | None = Field(None, validation_alias=AliasChoices("tools", "functions"))
    """The tools that the chat's assistant could call."""


class ScoreRequest(Asking):
    steps: Steps | None = None
    response: Text | None = None
    """A solution as one text, which the model cuts into steps."""

    @model_validator(mode="after")
    def has_a_solution(self) -> Self:
        if not (self.messages or (self.problem and (self.steps or self.response))):
            raise ValueError("Send `messages`, or a `problem` with a `response` or a list of `steps`")
        return self

    def solution(self) -> Solution | Unsplit:
        return (self.problem, self.steps) if self.problem and self.steps else Unsplit(dict(self))


class RerankRequest(Asking):
    candidates: Annotated[list[Candidate], Field(min_length=1, max_length=MAX_CANDIDATES)]
    """Solutions, each as its steps, as one text, or as the message or messages that would come next."""

    @model_validator(mode="after")
    def has_a_question(self) -> Self:
        if not self.problem and (not self.messages or any(map(_is_steps, self.candidates))):
            raise ValueError("Send a `problem`, or `messages` with candidates that are texts or messages")
        return self

    def solutions(self) -> list[Solution | Unsplit]:
        return [self._solution(candidate) for candidate in self.candidates]

    def _solution(self, candidate: Any) -> Solution | Unsplit:
        if self.problem and _is_steps(candidate):
            return self.problem, candidate
        return Unsplit.reply(self.messages or self.problem, candidate, self.tools, self.system)


def _is_steps(candidate: object) -> bool:
    return isinstance(candidate, list) and isinstance(candidate[0], str)


class SplitSolution(Body):
    problem: Question
    steps: Steps
    contexts: Annotated[list[Text], Field(max_length=MAX_STEPS + 1, fail_fast=True)] = []
    """What others said before the problem, and then before each step. The model reads it, and does not score it."""

    def solution(self) -> Solution:
        problem, *steps = map(with_context, chain(self.contexts, repeat("")), [self.problem, *self.steps])
        return problem, steps


class ProbabilitiesRequest(Body):
    solutions: Annotated[list[SplitSolution], Field(max_length=MAX_CANDIDATES)]
    stops_at_context: bool = False
    """Score a solution that is too long as far as it fits, and do not refuse it."""


class RewardSettings(Body):
    """In the URL, which is all that OpenRLHF lets its user set."""

    model_config = ConfigDict(extra="forbid")

    aggregation: Literal["min", "last", "product", "mean"] = "min"
    answer_weight: Annotated[float, Field(ge=0, le=1)] = 0.0


class RewardRequest(Body):
    model_config = ConfigDict(extra="allow")

    query: Annotated[list[str], Field(min_length=1, max_length=MAX_CANDIDATES)]
    """Each prompt, with the policy's response after it."""
    prompts: list[str]
    labels: list[Any] | None = None
    """The gold answers."""

    @model_validator(mode="after")
    def has_a_prompt_in_each_query(self) -> Self:
        if (self.model_extra or {}).keys() & RewardSettings.model_fields.keys():
            raise ValueError("`aggregation` and `answer_weight` go in the URL, as in /v1/reward?answer_weight=0.5")
        if len(self.prompts) != len(self.query) or len(self.labels or self.query) != len(self.query):
            raise ValueError("Send as many `prompts` and `labels` as there are in `query`")
        if any(_prompt_end(*pair) is None for pair in zip(self.query, self.prompts, strict=True)):
            raise ValueError("Each `query` must hold its prompt, and then the response")
        return self

    def solutions(self) -> list[Unsplit]:
        solutions = []
        for query, prompt in zip(self.query, self.prompts, strict=True):
            response = split_marks(query[_prompt_end(query, prompt) :], prompt)
            exchange = read_rollout(prompt, response, has_turns=True, needs_end=True)
            solutions.append(Unsplit.reply(exchange.prompt, exchange.reply, may_fail=True))
        return solutions


def _prompt_end(query: str, prompt: str) -> int | None:
    """The query has been through a tokenizer, which may change white space and accents, and may lack a long start."""
    tails = [tail for tail in (prompt, prompt[-200:]) if tail.strip()]
    for tail in tails:
        if (found := query.find(tail)) >= 0:
            return found + len(tail)
    return next((end for tail in tails if (end := locate([unicodedata.normalize("NFC", tail)], query)[0][1])), None)


class TurnScore(Body):
    message: int
    """The index of a message of the assistant. A candidate's messages count on from the request's."""
    score: float | None
    """Its steps' scores under the model's aggregation. Null if one of them was not read."""


class StepScores(Body):
    steps: list[str]
    """What was scored: the given steps, or what the assistant wrote, as the model cut it."""
    scores: list[float]
    """The score of each step, from 0 to 1."""
    score: float | None
    """The score of the whole solution. For a text or a chat it counts `finished`. Null with `unscored` steps."""
    finished: float | None
    """The chance that it ends with an answer. Null for a model without that output, and with `unscored` steps."""
    first_error: int
    """The first of those steps that is under the model's threshold, counted from 0, or -1."""
    ratings: list[int]
    """Each step's class: -1, 0 for neutral, or 1."""
    unscored: list[str]
    """The steps that follow those, past the model's context."""
    turns: list[TurnScore] = []
    """For a chat, a score for each message of the assistant."""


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
    """The candidates, best first. Those with no score come last, in their own order."""


class Probabilities(Body):
    positive: list[float]
    """For each step, the probability that it is right."""
    neutral: list[float]
    """The same for the neutral class. Empty unless the model has three classes."""
    finished: float | None
    """The probability that the last step that was read ends with an answer. Null for a model without that output."""


class ProbabilitiesReply(Named):
    scoring: dict[str, Any]
    """The model's prmflow.json: its aggregation, its threshold and how it counts neutral steps."""
    probabilities: list[Probabilities]


class RewardReply(Body):
    rewards: list[float]
    scores: list[float]
    """The same. OpenRLHF filters its samples by these."""
    extra_logs: dict[str, list[float]]
    """Whether each was `floored`, and with a checked answer its parts `process` and `correct`."""


class Health(Named):
    status: str
    """`ok`, or `failing` with status 503 when the model cannot score."""
    batches: int
    """The number of batches scored since the server started."""
