"""What a policy's tokenizer tells of a rollout: whether it ended, and which of its tokens are the template's."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from prmflow.data.chat.marks import MARK

REPLY = "Nobody at all"
PROBE = [{"role": "user", "content": "Who is there?"}, {"role": "assistant", "content": REPLY}]


class PolicyTokens:
    def __init__(self, tokenizer: Any, declared: Iterable[int | Iterable[int] | None]) -> None:
        """`declared` are the end tokens of the model and of its trainer."""
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {}).items()
        # Some tokenizers keep their headers when they decode, and so do not call them special.
        self._marks = {token: own.content for token, own in added if own.special or MARK.fullmatch(own.content)}
        groups = [tokenizer.eos_token_id, tokenizer.pad_token_id, self._end_of_turn(), *declared]
        self.ends = {token for own in groups for token in ([own] if isinstance(own, int) else own or ())}

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Texts and marks by turns. A mark that the policy spelt out with other tokens stays text."""
        pieces = [""]
        for is_mark, own in groupby(ids, key=self._marks.__contains__):
            if is_mark:
                pieces += [piece for token in own for piece in (self._marks[token], "")]
            else:
                pieces[-1] = self._tokenizer.decode(list(own))
        return pieces

    def _end_of_turn(self) -> list[int]:
        if getattr(self._tokenizer, "chat_template", None):
            with suppress(TemplateError, TypeError):  # Some want a system prompt, or content in parts.
                _, found, after = self._tokenizer.apply_chat_template(PROBE, tokenize=False).partition(REPLY)
                ids = self._tokenizer.encode(after, add_special_tokens=False) if found else []
                return [token for token in ids if token in self._marks][:1]
        return []
