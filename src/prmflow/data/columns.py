"""Which of a row's columns are the question and the answer."""

import re
from typing import Any

from prmflow.config.preparation import Prepare
from prmflow.data.choices import answer_letter, choice_texts, with_choices
from prmflow.data.rows import Row, UnusableRowError
from prmflow.domains import Domain
from prmflow.errors import InputError
from prmflow.problem import LOGGED, Problem

QUESTION_NAMES = ("question", "problem", "input", "prompt", "query")
ANSWER_NAMES = ("answer", "final_answer", "target", "gold", "ground_truth", "solution")
RESPONSE_NAMES = ("response", "responses", "completion", "completions")


def find_columns(row: Row, params: Prepare) -> tuple[str, str, str]:
    """Those of the question, the answer and logged solutions. The last two may be empty, but not both."""
    present = set(map(_plain, row.fields))
    has_tests = "tests" in present and "assert" in str(plain_fields(row)["tests"])
    if not params.answer_column and (has_tests or not present.isdisjoint(("test_list", "entry_point"))):
        raise InputError(f"{row.where} is a code task. Start from `prmflow init --preset code`, or set domain to code.")
    question = find_column(row, "question", params.question_column, QUESTION_NAMES)
    others = present - {_plain(params.answer_column or "")}
    response = next((name for name in RESPONSE_NAMES if name in others), "")
    # Logged solutions need no answer: another file may give it, and a judge does without.
    if response and not params.answer_column and present.isdisjoint(ANSWER_NAMES):
        return question, "", response
    return question, find_column(row, "answer", params.answer_column, ANSWER_NAMES), response


def to_problem(row: Row, params: Prepare, domain: Domain) -> Problem:
    fields = plain_fields(row)
    question_column, answer_column, response_column = find_columns(row, params)
    question = _text(fields.pop(question_column))
    if response_column and (responses := _texts(fields.pop(response_column))):
        fields[LOGGED] = responses
    given = fields.pop(answer_column, None) if answer_column else None
    if not question or not ((answer := _text(given)) or LOGGED in fields):
        raise UnusableRowError("no answer" if question else "no question")

    # SVAMP keeps the story apart from the question, and some MAWPS files keep the numbers apart from the text.
    if (body := _text(fields.get("body"))) and not question.startswith(body[:20]):
        question = f"{body}{'.' if body[-1].isalnum() else ''} {question}"
    if numbers := _text(fields.get("numbers")).split():
        values = {f"number{index}": number.removesuffix(".0") for index, number in enumerate(numbers)}
        question = re.sub(r"\bnumber\d+\b", lambda mask: values.get(mask[0], mask[0]), question)

    if options := fields.pop("choices", None) or fields.pop("options", None):
        fields["choices"] = choice_texts(options)
        return Problem(
            with_choices(question, fields["choices"]), answer and answer_letter(given, fields["choices"]), fields
        )
    if stated := domain.extract(answer):
        fields["solution"], answer = answer, stated
    elif answer_column == "solution" and len(answer.split()) > 3:
        raise UnusableRowError("a solution that states no final answer")
    if answer and not domain.grade(answer, answer):
        raise UnusableRowError("an answer that does not match itself")
    return Problem(question, answer, fields)


def plain_fields(row: Row) -> dict[str, Any]:
    return {_plain(name): value for name, value in row.fields.items()}


def find_column(row: Row, role: str, chosen: str | None, usual: tuple[str, ...]) -> str:
    present = set(map(_plain, row.fields))
    wanted = [_plain(chosen)] if chosen else usual
    for name in wanted:
        if name in present:
            return name
    raise InputError(
        f"{row.where}: found no {role} column ({', '.join(wanted)}) among {list(row.fields)!s:.200}. "
        f"Rename the column, or name it in prepare.{role}_column."
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _text(value: object) -> str:
    if isinstance(value, dict | list):
        raise UnusableRowError("a list or object in place of text")
    return "" if value is None or value != value else str(value).strip()


def _texts(value: object) -> list[str]:
    return [text for text in map(_text, value if isinstance(value, list) else [value]) if text]
