"""The rules that cut a response into steps. A model saves the one that it was trained with."""

from dataclasses import dataclass

from prmflow.core.context import without_mark
from prmflow.core.sentences import is_overlong, split_sentences
from prmflow.core.statements import code_in, statements
from prmflow.core.steps import MAX_STEPS, THOUGHT, cut, fold_thinking, split_after, split_before, split_paragraphs

TURN = "turn"


@dataclass(frozen=True)
class Splitter:
    steps: str = "line"
    """A value of `policy.steps`, or `statement` for a Python program."""
    pattern: str | None = None
    thinking: str = "scored"
    cuts_overlong: bool = False
    """Whether an overlong step is cut into sentences, which labels that go by the rule alone may not fit."""

    def __call__(self, response: str) -> tuple[str, ...]:
        steps = self._by_rule(without_mark(response))
        if not self.cuts_overlong or self.steps == TURN:
            return tuple(steps)
        parts = self._folded(
            [part for step in steps for part in (split_sentences(step) if is_overlong(step) else [step])]
        )
        return tuple(parts if len(parts) <= MAX_STEPS else steps)

    def _by_rule(self, response: str) -> list[str]:
        if self.steps == "statement":
            return list(statements(code_in(response)))
        if self.steps == TURN:
            return cut(response, [])
        if pattern := f"(?m)^{THOUGHT}" if self.steps == "thought_expression" else self.pattern:
            return self._folded(split_before(response, pattern))
        if self.steps == "sentence":
            return self._folded(split_sentences(response))
        return self._folded(split_paragraphs(response) if self.steps == "paragraph" else split_after(response, "\n"))

    def _folded(self, steps: list[str]) -> list[str]:
        return fold_thinking(steps) if self.thinking == "hidden" else steps


BY_LINE, BY_TURN = Splitter(), Splitter(TURN)
