"""The input formats of public reward models that prmflow did not train."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prmflow.core.context import without_mark
from prmflow.reward.encoder import Encoded

QWEN_SYSTEM_PROMPT = "Please reason step by step, and put your final answer within \\boxed{}."
STEP_END = "<a step ends here>"


@dataclass(frozen=True)
class _WholeText(ABC):
    """Shows the question and all steps, in one sequence."""

    tokenizer: Any

    @abstractmethod
    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]: ...

    def length(self, question: str, steps: Sequence[str]) -> int:
        return max((len(each.tokens) for each in self.encode(question, steps)), default=0)

    def texts(self, question: str, steps: Sequence[str]) -> list[str]:
        return ["\n".join([question, *map(str.strip, steps)])]

    def ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(without_mark(text), add_special_tokens=False))


@dataclass(frozen=True)
class TokenClassifier(_WholeText):
    """TRL's format: the question, then each step and the tag, tokenised separately. Scored at the tag."""

    tag: str = "\n"

    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        start = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]
        tokens, ends = start + self.ids(question), {}
        for index, step in enumerate(steps):
            tokens += self.ids(step.strip()) + self.ids(self.tag)
            ends[index] = len(tokens) - 1
        return [Encoded(tuple(tokens), ends)] if steps else []


@dataclass(frozen=True)
class PlusMinus(_WholeText):
    """Math-Shepherd's format: a line `Step 1: ... tag` per step. Scored at the tag, as the odds of + against -."""

    tag: str = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"
    signs = (" -", " +")

    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        pieces = [
            (f"{question} " if number == 1 else "\n") + f"Step {number}: {step.strip()} {self.tag}"
            for number, step in enumerate(steps, start=1)
        ]
        return _read_at_ends(self.tokenizer, pieces, add_special_tokens=True)


@dataclass(frozen=True)
class ChatPlusMinus(_WholeText):
    """RLHFlow's format: each step is a user turn, and the assistant answers + or -."""

    tag: str = "+"
    signs = ("-", "+")

    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        turns = []
        for step in (f"{question} {step.strip()}" if index == 0 else step.strip() for index, step in enumerate(steps)):
            turns += [{"role": "user", "content": step}, {"role": "assistant", "content": STEP_END + self.tag}]
        return _read_in_chat(self.tokenizer, turns) if steps else []


@dataclass(frozen=True)
class QwenPrm(_WholeText):
    """Qwen2.5-Math-PRM's format: one assistant turn, with a tag after each step. Scored at the tag."""

    tag: str = "<extra_0>"

    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        solution = "".join(step.strip() + self.tag + STEP_END for step in steps)
        contents = {"system": QWEN_SYSTEM_PROMPT, "user": question, "assistant": solution}
        return _read_in_chat(self.tokenizer, [{"role": role, "content": text} for role, text in contents.items()])


def _read_in_chat(tokenizer: Any, turns: list[dict[str, str]]) -> list[Encoded]:
    *pieces, _ = tokenizer.apply_chat_template(turns, tokenize=False).split(STEP_END)
    return _read_at_ends(tokenizer, pieces, add_special_tokens=False)


def _read_at_ends(tokenizer: Any, pieces: Sequence[str], add_special_tokens: bool) -> list[Encoded]:
    """Tokenises the text whole, as in training, and finds each piece's end by its offset.

    No token id is searched for: a tag's id changes with the text around it, and a step may hold the tag itself.
    """
    if not pieces:
        return []
    pieces = [without_mark(piece) for piece in pieces]
    encoding = tokenizer("".join(pieces), add_special_tokens=add_special_tokens, return_offsets_mapping=True)
    starts, positions = zip(
        *((start, position) for position, (start, end) in enumerate(encoding["offset_mapping"]) if end), strict=True
    )
    ends, length = {}, 0
    for index, piece in enumerate(pieces):
        length += len(piece)
        ends[index] = positions[bisect_right(starts, length - 1) - 1]
    return [Encoded(tuple(encoding["input_ids"]), ends)]
