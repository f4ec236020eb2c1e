"""What a policy is asked and what it answers, as every engine, annotator and search sees them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.tree import Node, Rollout

ABORTED = "abort"
ENDINGS = {
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call"), "stop"),
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_length", "repetition"), "length"),
    **dict.fromkeys(("safety", "recitation", "refusal"), "content_filter"),
    **dict.fromkeys(("error", "cancelled", "insufficient_system_resource"), ABORTED),
}


@dataclass(frozen=True, slots=True)
class Request:
    prompt: str
    add_special_tokens: bool
    n: int
    seed: int
    """Sample i uses `seed + i`, as in vLLM."""
    max_tokens: int
    temperature: float
    top_p: float
    stop: tuple[str, ...]
    family: str
    """The key for routing and caching, usually the problem's id. Requests with the same one share prefixes."""
    is_message: bool = False
    """The prompt is a user's message to a chat API, and not a text to continue."""
    bare_prompt: str = ""
    """The prompt without any steps, to check whether the question alone fits the context."""
    any_temperature: bool = False
    """Whether the model's default temperature is acceptable, if it refuses any other."""

    def one_by_one(self) -> list["Request"]:
        """A request for each of its samples, with the seed that the sample has here."""
        return [replace(self, n=1, seed=self.seed + index) for index in range(self.n)]


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    """Includes the stop string, if one ended it."""
    tokens: int
    finish: Literal["end_token", "stop_string", "length"]
    fault: str | None = None
    """Why the server gave no sample."""

    @classmethod
    def failed(cls, fault: str) -> "Completion":
        return cls("", 0, "length", fault)


Complete = Callable[[Request], Awaitable[list[Completion]]]


class ContextError(InputError):
    """A request is too long for the model, as it is served."""


class Policy(Protocol):
    async def sample(self, problem: Problem, start: Node, visits: range, *, one_step: bool = False) -> list[Rollout]:
        """One graded continuation of `start` for each visit. The same visit gives the same rollout again."""


class Engine(Protocol):
    async def complete(self, request: Request) -> list[Completion]: ...

    async def close(self) -> None: ...


def usual_ending(finish_reason: object) -> object:
    """OpenAI's word for it, or vLLM's for a reply that the server gave up. None if the server gave no reason."""
    if not isinstance(finish_reason, str):
        return finish_reason
    return ENDINGS.get(word := finish_reason.lower(), word) or None
