"""What an OpenAI-style server's reply must hold, and the completions in it."""

from functools import cache
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, NonNegativeInt

from prmflow.clients.endings import usual_ending
from prmflow.core.progress import note
from prmflow.core.steps import END_THINK, THINK
from prmflow.inference.completions import Completion, Request

CHARACTERS_PER_TOKEN = 4


class Part(BaseModel):
    type: str = "text"
    text: str = ""
    thinking: "str | list[Part] | None" = None

    @property
    def thought(self) -> str:
        return "".join(part.text for part in self.thinking) if isinstance(self.thinking, list) else self.thinking or ""


class Message(BaseModel):
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @property
    def answer(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if part.type in ("text", "output_text"))
        return self.content or ""

    @property
    def text(self) -> str:
        parts = self.content if isinstance(self.content, list) else []
        thinking = self.reasoning_content or self.reasoning or "".join(part.thought for part in parts)
        return f"{THINK}{thinking}{END_THINK}{self.answer}" if thinking else self.answer


class Choice(BaseModel):
    index: int = 0
    finish_reason: Annotated[Literal["stop", "length", "content_filter"] | None, BeforeValidator(usual_ending)]
    """A server that is shutting down gives another, for samples that it ended early."""
    text: str | None = None
    message: Message | None = None
    token_ids: list[int] | None = None
    stop_reason: str | int | None = None
    """vLLM only: the stop string that matched, or null or a token id if the model ended by itself."""

    @property
    def written(self) -> str:
        return self.message.text if self.message else self.text or ""

    @property
    def fault(self) -> str | None:
        """Why the server gave no real sample, or None if it did."""
        if self.finish_reason == "content_filter":
            return "the server's content_filter stopped it"
        is_silent = self.finish_reason != "length" and self.message and not self.message.answer.strip()
        if is_silent or (self.text is None and self.message is None):
            return "the server's reply had no content"
        return None


class Usage(BaseModel):
    completion_tokens: NonNegativeInt | None = None


class Reply(BaseModel):
    choices: list[Choice]
    usage: Usage | None = None

    def completions(self, request: Request) -> list[Completion]:
        return [self._completion(choice, request) for choice in sorted(self.choices, key=lambda each: each.index)]

    @property
    def names_stops(self) -> bool:
        return all("stop_reason" in choice.model_fields_set for choice in self.choices)

    def _completion(self, choice: Choice, request: Request) -> Completion:
        if choice.fault:
            return Completion.failed(choice.fault)
        text, tokens = choice.written, self._tokens(choice, request)
        if choice.finish_reason == "length" or (choice.finish_reason is None and tokens >= request.max_tokens):
            return Completion(text, tokens, "length")
        if isinstance(choice.stop_reason, str) or text.endswith(request.stop):
            return Completion(text, tokens, "stop_string")
        if not self.names_stops and len(request.stop) == 1 and text.strip():
            # Such a server drops the stop string too. If it was the model that ended, its next step is empty.
            return Completion(text + request.stop[0], tokens, "stop_string")
        return Completion(text, tokens, "end_token")

    def _tokens(self, choice: Choice, request: Request) -> int:
        if choice.token_ids is not None:
            return len(choice.token_ids)
        if choice.finish_reason == "length":
            return request.max_tokens
        if self.usage and self.usage.completion_tokens is not None:  # The usage covers all choices.
            share = (1 + len(choice.written)) / sum(1 + len(each.written) for each in self.choices)
            return max(round(self.usage.completion_tokens * share), 1)
        _warn_of_no_usage()
        return 1 + len(choice.written) // CHARACTERS_PER_TOKEN


@cache
def _warn_of_no_usage() -> None:
    note(f"warning: the server reports no usage, so {CHARACTERS_PER_TOKEN} characters are counted as a token.")
