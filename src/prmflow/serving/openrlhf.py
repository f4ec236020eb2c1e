"""OpenRLHF's remote reward. It sends the policy's own text, with its chat template and special tokens."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from prmflow.core.files import Record
from prmflow.reward.shaping import Reward
from prmflow.serving.host import Unsplit
from prmflow.serving.schemas import MAX_CANDIDATES, Body

BAR = "[|\N{FULLWIDTH VERTICAL LINE}]"
# ChatML, Llama 3, Gemma, then DeepSeek, Phi and Zephyr, then Mistral and Llama 2.
TURN = re.compile(
    r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>)|<\|start_header_id\|>(\w+)<\|end_header_id\|>|<start_of_turn>(\w+)\n"
    rf"|<{BAR}((?i:system|user|assistant)){BAR}>|\[(/?INST)\]"
)
SPECIAL = re.compile(rf"<{BAR}[\w\N{{LOWER ONE EIGHTH BLOCK}}]+{BAR}>|</?s>|<(?:bos|eos|pad|end_of_turn)>")
ROLES = {"inst": "user", "/inst": "assistant", "model": "assistant", "ipython": "tool"}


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
    """A tokenizer may put a token before the prompt, and OpenRLHF may cut a long one's start."""
    for tail in (prompt, prompt[-200:]):
        if tail.strip() and (found := query.find(tail)) >= 0:
            return found + len(tail)
    return None


def _solution(query: str, prompt: str) -> Unsplit:
    messages, response = _turns(prompt), query[_prompt_end(query, prompt) :]
    text, has_ended = SPECIAL.sub("", response), not SPECIAL.split(response)[-1].strip()
    if messages[-1]["role"] != "assistant":
        return Unsplit.reply(messages, text, may_fail=True)
    # Under a chat template every reply ends in a special token, unless it was cut off.
    opening = messages.pop()["content"]
    return Unsplit.reply(messages, opening + text if has_ended else "", may_fail=True)


def _turns(prompt: str) -> list[Record]:
    """A prompt of no known template is one message of the user."""
    starts = list(TURN.finditer(prompt))
    if not starts:
        return [{"role": "user", "content": SPECIAL.sub("", prompt)}]
    messages = []
    for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(prompt)], strict=True):
        role = next(filter(None, start.groups())).lower()
        messages.append({"role": ROLES.get(role, role), "content": SPECIAL.sub("", prompt[start.end() : end])})
    return messages
