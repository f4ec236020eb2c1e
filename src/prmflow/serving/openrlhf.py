"""OpenRLHF's remote reward. It sends the policy's own text, with its chat template and special tokens."""

import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from fastapi import HTTPException
from pydantic import ConfigDict, Field, model_validator

from prmflow.core.errors import InputError
from prmflow.data.chat.conversation import locate
from prmflow.data.chat.transcripts import read_rollout, split_marks
from prmflow.domains.grading import gold_answers
from prmflow.serving.host import Unsplit
from prmflow.serving.schemas import MAX_CANDIDATES, Body
from prmflow.serving.shaping import Reward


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

    def require_golds(self) -> None:
        if not self.labels:
            raise HTTPException(422, "`answer_weight` needs the gold answers in `labels`.")
        try:
            for label in self.labels:
                gold_answers(label)
        except InputError as error:
            raise HTTPException(422, str(error)) from None

    def solutions(self) -> list[Unsplit]:
        return [_solution(*pair) for pair in zip(self.query, self.prompts, strict=True)]


class RewardReply(Body):
    rewards: list[float]
    scores: list[float]
    """The same. OpenRLHF filters its samples by these."""
    extra_logs: dict[str, list[float]]
    """Whether each was `floored`, and with a checked answer its parts `process` and `correct`."""

    @classmethod
    def of(cls, rewards: Sequence[Reward], parts: Sequence[str]) -> Self:
        values, logs = (
            [each.value for each in rewards],
            {name: [getattr(each, name) for each in rewards] for name in parts},
        )
        return cls(rewards=values, scores=values, extra_logs=logs)


def _prompt_end(query: str, prompt: str) -> int | None:
    """The query has been through a tokenizer, which may change white space and accents, and may lack a long start."""
    tails = [tail for tail in (prompt, prompt[-200:]) if tail.strip()]
    for tail in tails:
        if (found := query.find(tail)) >= 0:
            return found + len(tail)
    return next((end for tail in tails if (end := locate([unicodedata.normalize("NFC", tail)], query)[0][1])), None)


def _solution(query: str, prompt: str) -> Unsplit:
    response = split_marks(query[_prompt_end(query, prompt) :], prompt)
    exchange = read_rollout(prompt, response, has_turns=True, needs_end=True)
    return Unsplit.reply(exchange.prompt, exchange.reply, may_fail=True)
