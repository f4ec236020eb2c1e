"""How the authors of published reward models cut, lay out and combine steps."""

import re
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from prmflow.core.steps import without_mark
from prmflow.model.encoder import Encoded, Layout
from prmflow.model.scores import ScoringConfig

QWEN_SYSTEM_PROMPT = "Please reason step by step, and put your final answer within \\boxed{}."
TEXT, SCORE = "<a text goes here>", "<a score is read here>"
"""Marks in a frame, which is all of an input but the user's own text."""


class PublishedLayout(Layout):
    """Shows the question and all steps, in one sequence."""

    tag: str
    needs_template = False
    signs: tuple[str, ...] = ()
    """For a language model: the tokens that it predicts after a wrong step, and after a right one."""

    def __init__(self, tokenizer: Any, tag: str | None = None) -> None:
        self.tokenizer, self.tag = tokenizer, tag or self.tag

    @abstractmethod
    def _encode(self, question: str, steps: Sequence[str]) -> Encoded: ...

    def encode(self, question: str, steps: Sequence[str]) -> list[Encoded]:
        return [self._encode(without_mark(question), list(map(without_mark, steps)))] if steps else []

    def length(self, question: str, steps: Sequence[str]) -> int:
        return max((len(each.tokens) for each in self.encode(question, steps)), default=0)

    def texts(self, question: str, steps: Sequence[str]) -> list[str]:
        return ["\n".join([question, *map(str.strip, steps)])]

    def _chat(self, turns: Iterable[tuple[str, str]]) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False))

    @cached_property
    def _special_token(self) -> re.Pattern[str]:
        tokens = [each.content for each in self.tokenizer.added_tokens_decoder.values() if each.special]
        return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")

    def _filled(self, frame: str, texts: Iterable[str]) -> Encoded:
        """Only the frame can hold a special token. What lies between two of them is tokenised whole, as in training.

        Scores are found by offset: a tag's id changes with the text around it, and a step may hold the tag itself.
        """
        tokens, ends, unused = list[int](), list[int](), iter(texts)
        for index, part in enumerate(self._special_token.split(frame)):
            if index % 2:
                tokens.append(self.tokenizer.convert_tokens_to_ids(part))
                continue
            pieces = [re.sub(TEXT, lambda _: next(unused), piece) for piece in part.split(SCORE)]
            encoding = self.tokenizer(
                "".join(pieces), add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True
            )
            starts = [start for start, _ in encoding["offset_mapping"]]
            ends += [len(tokens) + bisect_left(starts, end) - 1 for end in accumulate(map(len, pieces[:-1]))]
            tokens += encoding["input_ids"]
        return Encoded(tuple(tokens[: ends[-1] + 1]), dict(enumerate(ends)))


class TokenClassifier(PublishedLayout):
    """TRL's format: the question, then each step and the tag, tokenised separately. Scored at the tag."""

    tag = "\n"
    scoring = ScoringConfig(aggregation="min", steps="line")

    def _encode(self, question: str, steps: Sequence[str]) -> Encoded:
        start = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]
        tokens, ends = start + self.ids(question), {}
        for index, step in enumerate(steps):
            tokens += self.ids(step.strip()) + self._tag
            ends[index] = len(tokens) - 1
        return Encoded(tuple(tokens), ends)

    @cached_property
    def _tag(self) -> list[int]:
        return list(self._filled(self.tag + SCORE, []).tokens)


class Skywork(TokenClassifier):
    """The problem and a line break, then each line tokenised alone, blank ones too. Scored at a step's last break."""

    scoring = ScoringConfig(aggregation="mean", steps="line")

    def _encode(self, question: str, steps: Sequence[str]) -> Encoded:
        tokens, ends = list(self._filled(f"{self.tokenizer.bos_token or ''}{TEXT}\n{SCORE}", [question]).tokens), {}
        for index, step in enumerate(steps):
            for line in step.removesuffix(self.tag).split(self.tag):
                tokens += self.ids(line) + self._tag[-1:]
                if line.strip() or index not in ends:
                    ends[index] = len(tokens) - 1
        return Encoded(tuple(tokens), ends)


class PlusMinus(PublishedLayout):
    """Math-Shepherd's format: a line `Step 1: ... tag` per step. Scored at the tag, as the odds of + against -."""

    tag = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"
    scoring = ScoringConfig(aggregation="min", steps="line")
    signs = (" -", " +")

    def _encode(self, question: str, steps: Sequence[str]) -> Encoded:
        # A solution in this format has its numbers already, and may have its tags.
        texts = (step.strip().removesuffix(f" {self.tag}") for step in steps)
        lines = [text if re.match(r"Step \d+:", text) else f"Step {n}: {text}" for n, text in enumerate(texts, start=1)]
        frame = f"{self._start}{TEXT} " + "\n".join([f"{TEXT} {self.tag}{SCORE}"] * len(steps))
        return self._filled(frame, [question, *lines])

    @cached_property
    def _start(self) -> str:
        adds_bos = self.tokenizer.encode("", split_special_tokens=True)[:1] == [self.tokenizer.bos_token_id]
        return self.tokenizer.bos_token if adds_bos else ""


class ChatPlusMinus(PublishedLayout):
    """RLHFlow's format: each step is a user turn, and the assistant answers + or -."""

    tag = "+"
    scoring = ScoringConfig(aggregation="mean", steps="paragraph")
    needs_template = True
    signs = ("-", "+")

    def _encode(self, question: str, steps: Sequence[str]) -> Encoded:
        frame = self._chat([("user", TEXT), ("assistant", SCORE + self.tag)] * len(steps))
        return self._filled(frame, map(str.strip, [f"{question} {steps[0].strip()}", *steps[1:]]))


class QwenPrm(PublishedLayout):
    """Qwen2.5-Math-PRM's format: one assistant turn, with a tag after each step. Scored at the tag."""

    tag = "<extra_0>"
    scoring = ScoringConfig(aggregation="product", steps="paragraph")
    needs_template = True

    def _encode(self, question: str, steps: Sequence[str]) -> Encoded:
        solution = (TEXT + self.tag + SCORE) * len(steps)
        frame = self._chat([("system", QWEN_SYSTEM_PROMPT), ("user", TEXT), ("assistant", solution)])
        return self._filled(frame, [question, *map(str.strip, steps)])


LAYOUTS: dict[str, type[PublishedLayout]] = {
    "token_classifier": TokenClassifier,
    "skywork": Skywork,
    "plus_minus": PlusMinus,
    "chat_plus_minus": ChatPlusMinus,
    "qwen": QwenPrm,
}
