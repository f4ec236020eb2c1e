"""The context of a step, as the turns of those who spoke. A tool's JSON becomes an outline that can be read."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from markupsafe import Markup

from prmflow.core.context import said_in

FOLD_CHARACTERS, FOLD_LINES = 300, 5


@dataclass(frozen=True)
class Turn:
    speaker: str
    text: str

    @property
    def is_long(self) -> bool:
        return len(self.text) > FOLD_CHARACTERS or self.text.count("\n") >= FOLD_LINES or self.speaker == "Tools"

    @property
    def is_data(self) -> bool:
        return self.speaker not in ("System", "User", "Assistant", "")

    @property
    def preview(self) -> str:
        return (" \N{MIDDLE DOT} ".join(_strings(self._value)) or self.text)[:FOLD_CHARACTERS]

    @property
    def data_html(self) -> Markup:
        return _outline(self._value) if self._value else Markup("<pre>{}</pre>").format(self.text)

    @cached_property
    def _value(self) -> Any:
        """Long JSON, with objects as tuples of pairs and numbers as bytes, so that no key or digit is lost."""
        if not (self.is_data and self.is_long and self.text.startswith(("{", "["))):
            return None
        try:
            value = json.loads(self.text, object_pairs_hook=tuple, parse_float=str.encode, parse_int=str.encode)
            _outline(value).encode()  # JSON can spell half of a surrogate pair, and nest without end.
        except (ValueError, RecursionError):
            return None
        return value


def turns_in(context: str) -> list[Turn]:
    """The last turn is only the name of who speaks next, so it has no text and is left out."""
    turns = [Turn(speaker, text.strip()) for speaker, text in said_in(context)]
    return [turn for place, turn in enumerate(turns) if turn.text or (turn.speaker and place < len(turns) - 1)]


def _outline(value: Any) -> Markup:
    if value and isinstance(value, tuple):
        fields = (Markup('<div><span class="key">{}:</span> {}</div>').format(k, _outline(v)) for k, v in value)
        return Markup('<div class="fields">{}</div>').format(Markup().join(fields))
    if value and isinstance(value, list):
        items = (Markup("<li>{}</li>").format(_outline(each)) for each in value)
        return Markup("<ol>{}</ol>").format(Markup().join(items))
    if value and isinstance(value, str):
        return Markup.escape(value)
    literal = value.decode() if isinstance(value, bytes) else json.dumps({} if value == () else value)
    return Markup("<code>{}</code>").format(literal)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _strings(each[1] if isinstance(value, tuple) else each)
