"""The rules that cut a response into steps. A model saves the one that it was trained with."""

from dataclasses import dataclass

from prmflow.core.sentences import split_sentences
from prmflow.core.steps import THOUGHT, fold_thinking, split_after, split_before
from prmflow.domains.code.steps import code_in, statements


@dataclass(frozen=True)
class Splitter:
    steps: str = "line"
    """A value of `policy.steps`, or `statement` for a Python program."""
    pattern: str | None = None
    thinking: str = "scored"

    def __call__(self, response: str) -> tuple[str, ...]:
        if self.steps == "statement":
            return tuple(statements(code_in(response)))
        if pattern := f"(?m)^{THOUGHT}" if self.steps == "thought_expression" else self.pattern:
            steps = split_before(response, pattern)
        elif self.steps == "sentence":
            steps = split_sentences(response)
        else:
            steps = split_after(response, "\n\n" if self.steps == "paragraph" else "\n")
        return tuple(fold_thinking(steps) if self.thinking == "hidden" else steps)
