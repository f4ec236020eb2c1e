"""A policy's chat template, and what it and the tokenizer say about the replies that the policy writes."""

import re
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property

from jinja2 import TemplateError

from prmflow.config.data_stages import PolicyParams
from prmflow.config.hub import pinned, policy_source
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.steps import THINKING_MARKS

# Some chat templates print today's date, which would change every prompt overnight.
TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
TEMPLATE_DATE = date(2025, 1, 1)

ASKED, REASONED, ANSWERED = "[asked]", "[reasoned]", "[answered]"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class ChatFormat:
    """What an engine must know of a chat prompt. The defaults suit a plain text."""

    options: Record = field(default_factory=dict)
    """For a server that renders the template itself."""
    turn_end: dict[int, str] = field(default_factory=dict)
    """The token with which the template ends a reply, which a generation config may leave out."""
    kept_tokens: tuple[str, ...] = ()
    """The special tokens, if they mark the thinking, and so must stay in a sample."""

    def without_end_token(self, text: str) -> str:
        ends = (*self.turn_end.values(), *self.kept_tokens)
        return text.removesuffix(next(filter(text.endswith, ends), ""))


PLAIN_TEXT = ChatFormat()


class ChatTemplate:
    def __init__(self, policy: PolicyParams) -> None:
        from transformers import AutoTokenizer

        self._model, self._options = policy.model, policy.chat_template_kwargs
        self._tokenizer = pinned(policy_source(policy)).load(AutoTokenizer)
        if not self._tokenizer.chat_template:
            raise InputError(f"{policy.model} has no chat template. Set policy.prompt to few_shot.")
        source = self._tokenizer.get_chat_template()
        self._source = TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call["format"])), source)
        if unread := sorted(self._options.keys() - re.findall(r"\w+", source)):
            raise InputError(
                f"The chat template of {policy.model} has no option {unread[0]}, so that would change nothing. Take "
                "it out of policy.chat_template_kwargs. The model's card names the options that there are."
            )

    def prompt(self, message: str) -> str:
        return self._render([{"role": "user", "content": message}], add_generation_prompt=True)

    @cached_property
    def format(self) -> ChatFormat:
        added = self._tokenizer.added_tokens_decoder
        special = tuple(token.content for token in added.values() if token.special)
        before, _, after = self._exchange(**dict.fromkeys(REASONING_FIELDS, REASONED)).partition(ANSWERED)
        # A token that also closes the thinking ends only a part of the reply.
        closings = [
            closing
            for opening, closing in THINKING_MARKS.items()
            if opening.startswith(tuple(token.content for token in added.values()))
        ]
        inside = before.partition(REASONED)[2] + "".join(closings)
        ends = [
            (number, added[number].content)
            for number in self._tokenizer.encode(after, add_special_tokens=False)
            if number in added and added[number].content.strip() and added[number].content not in inside
        ]
        marks_thinking = any(opening.startswith(special) for opening in THINKING_MARKS)
        return ChatFormat(turn_end=dict(ends[:1]), kept_tokens=special if marks_thinking else ())

    @property
    def answer_channel(self) -> str:
        """What must stand between the prompt and an answer, where a reply has to begin by naming its channel."""
        prompt, before = self.prompt(ASKED), self._exchange().partition(ANSWERED)[0]
        return before.removeprefix(prompt) if self.format.kept_tokens and before.startswith(prompt) else ""

    def _exchange(self, **fields: str) -> str:
        """A question and its reply, or nothing if the template cannot write one."""
        turns = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED, **fields}]
        try:
            return self._render(turns, add_generation_prompt=False)
        except InputError:
            return ""

    def _render(self, turns: list[Record], add_generation_prompt: bool) -> str:
        fixed = {"chat_template": self._source, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        try:
            return str(self._tokenizer.apply_chat_template(turns, **fixed, **self._options))
        except (TemplateError, TypeError, ValueError) as error:
            remedy = "Check policy.chat_template_kwargs" if self._options else "Set policy.prompt to few_shot"
            raise InputError(f"The chat template of {self._model} failed ({error}). {remedy}.") from None
