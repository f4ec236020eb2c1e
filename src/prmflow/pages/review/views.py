"""Solutions as HTML, and apart from them, what would bias their rater: the scores, the labels and the outcome."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from markupsafe import Markup

from prmflow.core.files import Record
from prmflow.core.steps import context_in, own_text, said_in, strip_blank_lines, without_mark
from prmflow.core.tree import ADAPTIVE, Label
from prmflow.pages.formulas import as_answer, templates_in, whole_with_formulas
from prmflow.pages.review.pending import ModelView, Reviewable, priority
from prmflow.pages.review.ratings import Review, Solution

FOLD_CHARACTERS, FOLD_LINES = 300, 5
MAX_LISTED, TITLE_CHARACTERS = 50, 200
OUTCOMES = {True: "The outcome is right.", False: "The outcome is wrong.", None: "No outcome is known."}
TOOL_CALL = re.compile(r"Call ([^\s(]+)\((.*)\)\s*", re.DOTALL)
CODE = re.compile(r"(```.*?(?:```|\Z)|`[^`\n]+`)", re.DOTALL)
TEMPLATES = templates_in("review/page")


def solution_html(candidate: Reviewable, is_code: bool) -> str:
    question, steps, in_fence = candidate.problem.question, [], False
    for step in candidate.steps:
        text = without_mark(own_text(step))
        # A fenced block with blank lines in it is cut into several steps.
        in_fence = in_fence and not context_in(step)
        steps.append((turns_in(context_in(step)), _step_html(text, is_code, in_fence)))
        in_fence ^= text.count("```") % 2 == 1
    asked = own_text(question)
    return TEMPLATES.get_template("solution.html").render(
        opening=turns_in(context_in(question)),
        asker="User" if any(map(context_in, (question, *candidate.steps))) else "Problem",
        question=_preformatted(asked) if is_code else _prose(asked),
        steps=steps,
        prose=_prose,
    )


def _step_html(text: str, is_code: bool, in_fence: bool) -> Markup:
    if is_code or in_fence:
        return _preformatted(text)
    if call := TOOL_CALL.fullmatch(text):
        return Markup('<pre><span class="call">Call</span> <b>{}</b>({})</pre>').format(*call.groups())
    return _prose(text)


def _preformatted(text: str) -> Markup:
    return Markup("<pre>{}</pre>").format(strip_blank_lines(text))


def _prose(text: str) -> Markup:
    """A dollar sign in code opens no formula."""
    parts = enumerate(CODE.split(strip_blank_lines(text)))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if place % 2 else whole_with_formulas(part) for place, part in parts
    )


@dataclass(frozen=True)
class ShownTurn:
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


def turns_in(context: str) -> list[ShownTurn]:
    """The last turn is only the name of who speaks next, so it has no text and is left out."""
    turns = [ShownTurn(speaker, text.strip()) for speaker, text in said_in(context)]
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


def rated_html(reviews: Sequence[Review], search: str) -> str:
    """The reviews whose question and steps hold every word of `search`, the latest first."""
    words = search.casefold().split()
    texts = (" ".join([each.solution.problem.question, *each.solution.steps]).casefold() for each in reviews)
    found = [each for each, text in zip(reviews, texts, strict=True) if all(word in text for word in words)]
    return TEMPLATES.get_template("rated.html").render(reviews=found[::-1][:MAX_LISTED], found=len(found), title=_title)


def _title(solution: Solution) -> Markup:
    question = " ".join(own_text(solution.problem.question).split())
    return _prose(question[:TITLE_CHARACTERS] + ("…" if question[TITLE_CHARACTERS:] else ""))


def hints(candidate: Reviewable, scored: ModelView | None, shows_answer: bool) -> Record:
    scores = list(scored.scores) if scored else []
    steps = [
        {
            "score": scores[index] if index < len(scores) else None,
            "flagged": scored is not None and index < len(scores) and scores[index] < scored.threshold,
            "label": _described(label, verdict) if label else None,
            "verdict": verdict,
        }
        for index, (label, verdict) in enumerate(zip(candidate.labels, candidate.verdicts, strict=True))
    ]
    facts = [OUTCOMES[candidate.correct]]
    if shows_answer and candidate.problem.answer:
        facts.append(Markup("The gold answer is {}.").format(as_answer(candidate.problem.answer)))
    if scored and len(scores) < len(steps):
        facts.append(f"The model could score {len(scores)} of the {len(steps)} steps.")
    if scored and scores:
        facts += [f"The model's threshold is {scored.threshold:.2f}.", priority(candidate, scored).reason]
    return {"steps": steps, "summary": Markup(" ").join(facts).strip()}


def _described(label: Label, verdict: bool | None) -> str:
    source = label.source.replace("_", " ")
    if label.neutral:
        return f"{source}: neutral"
    if label.value in (0, 1) and verdict is not None and not label.visits:
        return f"{source}: {'right' if verdict else 'wrong'}"
    if label.visits and label.source != ADAPTIVE:
        return f"{source}: {round(label.value * label.visits)} of {label.visits} ended right"
    return f"{source}: {label.value:.2f}"
