"""Which column of a row holds what, and the problem that its question, answer and choices make."""

import datetime
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.problem import LOGGED, Problem
from prmflow.core.progress import note
from prmflow.core.splitter import BY_TURN
from prmflow.core.steps import own_text, without_mark
from prmflow.data.chat.messages import read_messages, role_of
from prmflow.data.chat.solutions import chat_column, messages_in, read_solution
from prmflow.data.outcomes import NAMED_OUTCOME, is_verdict
from prmflow.data.records import cells_in, unpacked, unpacked_fields
from prmflow.data.rows import (
    ANSWER_NAMES,
    GOLD_NAMES,
    QUESTION_NAMES,
    REPLY_NAMES,
    RESPONSE_NAMES,
    SYSTEM_NAMES,
    TOOL_NAMES,
    Grader,
    Row,
    UnusableRowError,
    list_in,
    names_for,
    normalize_name,
    plain_fields,
)

LETTERED = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[).:]\s*")
COLUMN_SERIES = [
    [prefix + mark for mark in marks]
    for prefix in ("option", "option_", "choice", "choice_")
    for marks in (ascii_uppercase.lower(), "123456789")
] + [list(ascii_uppercase.lower())]
CONVENTIONS = ("index_from_0", "index_from_1", "text")

USUAL_NAMES = {"messages_column": "messages", "outcome_column": NAMED_OUTCOME, "group_column": "group"}
_ABSENT = object()

TEST_NAMES = ("tests", "test_list", "test", "unit_tests")
STORY_NAMES = ("body", "context", "passage")
OPENS_A_LIST = re.compile(r"""\[\s*['"]""")
# In JSON, `\frac` with one backslash is a form feed and `rac`.
LOST_BACKSLASH = re.compile(r"[\b\f][a-z]{2}|\t(?:imes|ext|heta|frac)\b|\right\b")
NO_VALUE = re.compile(r"(?i)nan|null|n/a|tbd|todo|[-?\N{EN DASH}\N{EM DASH}]+|#[A-Z/0]+[!?]|#N/A")


class MissingColumnError(InputError):
    """A column is missing. Only the row is skipped if other rows have it; otherwise the file is refused."""

    def __init__(self, message: str, role: str) -> None:
        super().__init__(message)
        self.role = role


def with_named_columns(row: Row, params: PrepareParams) -> Row:
    """A file without such a column is read by the usual names, since a data folder may hold several kinds."""
    found = dict[str, Any]()
    for parameter, cell in named_cells(row, params).items():
        found[USUAL_NAMES[parameter]] = cell
        # As in a request, whose tools and reply stand beside its messages.
        if parameter == "messages_column" and (holder := str(params.messages_column).rpartition(".")[0]):
            found |= _cells_at(row, {name: f"{holder}.{name}" for name in (*SYSTEM_NAMES, *TOOL_NAMES, *REPLY_NAMES)})
    if not found:
        return row
    taken = {*found, normalize_name(params.messages_column or "")}
    others = {name: cell for name, cell in row.fields.items() if normalize_name(name) not in taken}
    return replace(row, fields=others | found)


def named_cells(row: Row, params: PrepareParams) -> Record:
    """By parameter, for those whose column the row has."""
    return _cells_at(row, {parameter: path for parameter in USUAL_NAMES if (path := getattr(params, parameter))})


def named_columns(params: PrepareParams) -> set[str]:
    """The columns in which the parameters' paths may begin."""
    paths = (normalize_name(getattr(params, parameter) or "").removeprefix("attributes.") for parameter in USUAL_NAMES)
    return {name for path in paths for name in (path, path.partition(".")[0])}


def _cells_at(row: Row, paths: dict[str, str]) -> Record:
    return {name: cell for name, path in paths.items() if (cell := _cell_at(row.fields, path)) is not _ABSENT}


def _cell_at(value: Any, path: str) -> Any:
    """Dots lead into objects and lists, unless a column has them in its name. A span's `attributes` needs no naming."""
    if not isinstance(fields := unpacked(value), dict | list):
        return _ABSENT
    path = normalize_name(path)
    for name, cell in fields.items() if isinstance(fields, dict) else enumerate(fields):
        if (key := normalize_name(str(name))) == path:
            return cell
        leads_on = key == "attributes" or path.startswith(f"{key}.")
        if leads_on and (inner := _cell_at(cell, path.removeprefix(f"{key}."))) is not _ABSENT:
            return inner
    return _ABSENT


def find_columns(row: Row, params: PrepareParams) -> tuple[str, str, str]:
    """The columns of the question, the answer and logged solutions. One of the last two may be empty."""
    present = set(map(normalize_name, row.fields))
    has_tests = "tests" in present and "assert" in str(plain_fields(row)["tests"])
    if not params.answer_column and (has_tests or not present.isdisjoint(("test_list", "entry_point"))):
        raise InputError(f"{row.where} is a code task. Start from `prmflow init --preset code`, or set domain to code.")
    question = find_column(row, "question", params.question_column, QUESTION_NAMES)
    if not params.question_column and str(plain_fields(row)[question]).strip().isdigit():  # It numbers the rows.
        question = next((name for name in QUESTION_NAMES if name in present - {question}), question)
    others = present - {normalize_name(params.answer_column or "")}
    response = next((name for name in RESPONSE_NAMES if name in others), "")
    answers = ANSWER_NAMES[:-1] if "b" in present else ANSWER_NAMES  # Beside `b`, `a` is a choice.
    if not params.answer_column and (filled := _filled_gold(plain_fields(row))):
        return question, filled, response
    # Logged solutions need no answer: another file may give it, and a judge does without.
    if response and not params.answer_column and present.isdisjoint(answers):
        return question, "", response
    return question, find_column(row, "answer", params.answer_column, answers), response


def find_column(row: Row, role: str, chosen: str | None, usual: tuple[str, ...]) -> str:
    present, wanted = set(map(normalize_name, row.fields)), names_for(chosen, usual)
    for name in wanted:
        if name in present:
            return name
    message = (
        f"{row.where}: found no {role} column ({', '.join(wanted[:4])}{'' if chosen else ', ...'}) among "
        f"{list(row.fields)!s:.200}. Rename the column, or name it with `--set prepare.{role}_column=NAME`."
    )
    chats = (path for path, cell in cells_in(row.fields) if list_in(cell) and all(map(role_of, cell)))
    if role == "question" and (path := next(chats, None)):
        message += f" If `{path}` is the chat, name it with `--set prepare.messages_column={path}`."
    raise MissingColumnError(message, role)


def _filled_gold(fields: Record) -> str | None:
    """The first column of gold answers that is not empty. `label` and `correct` are one only if they name a choice."""
    if filled := next((name for name in GOLD_NAMES if fields.get(name) not in (None, "")), None):
        return filled
    if fields.keys().isdisjoint(("choices", "options")) or any(fields.get(name) for name in ANSWER_NAMES):
        return None
    return next((name for name in ("label", "correct") if re.fullmatch("[A-J]", str(fields.get(name)))), None)


def flat_row(row: Row) -> Row:
    """verl keeps the answer in `reward_model.ground_truth`, and may keep the bare question beside it."""
    fields = unpacked_fields(row)
    if isinstance(reward := fields.get("reward_model"), dict) and "ground_truth" in reward:
        truth, info = fields.pop("reward_model")["ground_truth"], fields.get("extra_info")
        inner = truth if isinstance(truth, dict) else {"target": truth}
        if isinstance(info, dict):
            inner = {name: info[name] for name in ("question", "split") if name in info} | inner
        fields = inner | fields
        if "question" in inner:
            fields.pop("prompt", None)
    if list(map(role_of, messages_in(fields))).count("assistant") == 1:
        with suppress(UnusableRowError):
            fields["response"] = "\n".join(map(own_text, read_solution(fields | {"steps": None}, BY_TURN).steps))
    if (chat := chat_column(fields)) and fields.keys().isdisjoint(QUESTION_NAMES):
        fields["prompt"] = fields.pop(chat)
    return Row(fields, row.where, row.names)


def to_problem(row: Row, params: PrepareParams, grader: Grader) -> Problem:
    """Converts a row from `flat_row` to a problem. `params.choice_answer` must already be resolved."""
    fields = dict(row.fields)
    question_column, answer_column, response_column = find_columns(row, params)
    question = take_question(fields, question_column)
    if response_column.endswith("s") and _is_broken_list(fields[response_column]):
        raise UnusableRowError("a list of solutions that is cut short, or is neither JSON nor Python")
    if response_column and (responses := _texts(fields.pop(response_column))):
        fields[LOGGED] = responses
    if (choices := _take_choices(fields)) and isinstance(fields.get(answer_column), list):
        raise UnusableRowError("several answers to one multiple choice")
    answer = _answer(fields.pop(answer_column, None))
    if not question or not (answer or LOGGED in fields):
        raise UnusableRowError("no answer" if question else "no question")
    if normalize_name(question[:100]) == question_column and normalize_name(answer[:100]) == answer_column:
        raise UnusableRowError("the header over again")
    if is_verdict(answer) and not choices:
        raise UnusableRowError("pass or fail for an answer, which is an outcome and needs its `response`")
    if question.isdigit() and not params.question_column:
        raise UnusableRowError("a bare number for a question; prepare.question_column names another column")
    if normalize_name(question[:100]) in ("total", "grand_total", "sum"):
        raise UnusableRowError("a spreadsheet's total")

    if choices:
        letter = answer and _answer_letter(answer, choices, params.choice_answer)
        lines = (f"{mark}) {text}" for mark, text in zip(ascii_uppercase, choices, strict=False))
        return Problem("\n".join([question, *lines, "Answer with a letter."]), letter, fields | {"choices": choices})
    if stated := grader.gold_in(answer, answer_column):
        fields["solution"], answer = answer, stated
    if answer and not grader.is_gold(answer):
        raise UnusableRowError("an answer that does not match itself")
    return Problem(question, answer, fields)


def take_question(fields: Record, column: str) -> str:
    given = fields.pop(column)
    if isinstance(given, list) and given and all(isinstance(turn, dict) for turn in given):
        asked = [turn.text for turn in read_messages([turn for turn in given if role_of(turn) == "user"]) if turn.text]
        if len(asked) != 1:
            raise UnusableRowError("a conversation that has not exactly one user's turn")
        [given] = asked
    question = _text(given)
    if column == "input" and "instruction" in fields:  # Alpaca's layout, whose input is mostly empty.
        question = "\n".join(filter(None, [_text(fields.pop("instruction")), question]))
    # SVAMP keeps the story apart from the question, and some MAWPS files keep the numbers apart from the text.
    stories = (_text(fields[name]) for name in STORY_NAMES if isinstance(fields.get(name), str))
    if question and (body := next(stories, "")) and not question.startswith(body[:20]):
        question = f"{body}{'.' if body[-1].isalnum() else ''} {question}"
    if "numbers" in fields and (masks := set(re.findall(r"\bnumber\d+\b", question))):
        numbers = _texts(fields["numbers"]) if isinstance(fields["numbers"], list) else _text(fields["numbers"]).split()
        values = {f"number{index}": number.removesuffix(".0") for index, number in enumerate(numbers)}
        if masks - values.keys():
            raise UnusableRowError("more masks than numbers")
        question = re.sub(r"\bnumber\d+\b", lambda mask: values[mask[0]], question)
    return question


def _answer(value: object) -> str:
    if isinstance(value, datetime.date | datetime.timedelta):
        raise UnusableRowError("a date or duration for an answer, as a spreadsheet makes of 1/2 outside a text cell")
    if isinstance(value, list) and len(value) > 1:
        raise UnusableRowError("a list of answers, which may be alternatives or parts")
    answer = "".join(_texts(value))
    return "" if NO_VALUE.fullmatch(answer) else answer


def _text(value: object) -> str:
    if isinstance(value, dict | list):
        raise UnusableRowError("a list or object in place of text")
    try:
        text = value.decode() if isinstance(value, bytes) else "" if value is None or value != value else str(value)
        text.encode()
    except UnicodeError:
        raise UnusableRowError("characters that are not valid text") from None
    if LOST_BACKSLASH.search(text):
        raise UnusableRowError("LaTeX whose backslashes were not doubled, as JSON needs")
    return without_mark(text).replace("\r\n", "\n").strip()


def _texts(value: object) -> list[str]:
    return [text for text in map(_text, value if isinstance(value, list) else [value]) if text]


def _is_broken_list(cell: object) -> bool:
    return isinstance(cell, str) and OPENS_A_LIST.match(cell) is not None and unpacked(cell) is cell


def with_convention(rows: Iterable[Row], params: PrepareParams) -> PrepareParams:
    """`params` with `choice_answer: auto` resolved to the convention for numeric answers that fits most rows."""
    if params.choice_answer != "auto":
        return params
    cases = []
    for row in rows:
        with suppress(UnusableRowError, MissingColumnError):
            choices = _take_choices(dict(row.fields))
            if choices and _is_index(answer := row.fields.get(find_columns(row, params)[1])):
                cases.append((row.where, answer, choices))
    return params.model_copy(update={"choice_answer": _convention_of(cases)})


def _convention_of(cases: Sequence[tuple[str, object, list[str]]]) -> str:
    """A case is a row's place, its answer and its choices."""
    indices = {
        name: [_choice_index(str(answer).strip(), choices, name) for _, answer, choices in cases]
        for name in CONVENTIONS
    }
    fewest_misses = min(own.count(None) for own in indices.values())
    best, *ties = (name for name in CONVENTIONS if indices[name].count(None) == fewest_misses)
    if best == "index_from_0" and all(isinstance(answer, int) for _, answer, _ in cases):
        if cases and "text" in ties:
            note(f"{cases[0][0]}: answers are read as indexes from 0, and not as choices. See prepare.choice_answer.")
        return best  # As in MMLU and on the Hub.
    for other in ties:
        for (where, answer, _), ours, theirs in zip(cases, indices[best], indices[other], strict=True):
            if ours != theirs:
                raise InputError(
                    f"{where}: the answer {answer} names different choices as {best} and as {other}. Set "
                    "prepare.choice_answer to one of them, or give letters."
                )
    return best


def _take_choices(fields: Record) -> list[str]:
    """Pops the choices from one column, or from the columns A, B and so on. Empty if there are none."""
    if given := fields.pop("choices", None) or fields.pop("options", None):
        return _choice_texts(given)
    for series in (each for each in COLUMN_SERIES if each[0] in fields):
        names = list(takewhile(fields.__contains__, series))
        if len(names) > (2 if names[0] == "a" else 1):
            texts = ["" if (cell := fields.pop(name)) is None else str(cell).strip() for name in names]
            return _choice_texts(list(takewhile(bool, texts))) if any(texts) else []
    return []


def _choice_texts(value: object) -> list[str]:
    """From a list, a mapping of letters, either one printed into a cell, or one text such as `A) 3 B) 4`."""
    value = unpacked(value)
    if isinstance(value, dict):
        value = value["text"] if "text" in value else [value[key] for key in sorted(value, key=str)]
    if isinstance(value, str):
        value = _split_choices(value)
    if not isinstance(value, list) or not 2 <= len(value) <= len(ascii_uppercase):
        raise UnusableRowError("choices that are neither a list nor a text like 'A) 3 B) 4'")
    texts = [str(each).strip() for each in value]
    marks = [LETTERED.match(text) for text in texts]
    if all(mark and mark[1] == letter for mark, letter in zip(marks, ascii_uppercase, strict=False)):
        return [LETTERED.sub("", text, count=1) for text in texts]
    return texts


def _split_choices(text: str) -> list[str]:
    """Only the next letter in order can begin a choice, so "vitamin C. " inside the first does not."""
    starts: list[int] = []
    for mark in LETTERED.finditer(text):
        if ord(mark[1]) - ord("A") == len(starts):
            starts.append(mark.start())
    return [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]


def _answer_letter(answer: str, choices: list[str], convention: str) -> str:
    """`answer` is a letter, one of the choices, or a number under the file's convention."""
    letters, marked = list(ascii_uppercase[: len(choices)]), LETTERED.match(answer)
    if answer.strip("().").upper() in letters:
        return answer.strip("().").upper()
    index = _choice_index(answer, choices, convention if _is_index(answer) else "text")
    if index is None and marked and _choice_index(answer[marked.end() :], choices, "text") == ord(marked[1]) - ord("A"):
        return marked[1]
    if index is None:
        raise UnusableRowError("an answer that is none of its choices")
    return letters[index]


def _is_index(answer: object) -> bool:
    return re.fullmatch(r"[0-9]{1,2}(?:\.0)?", str(answer).strip()) is not None


def _choice_index(answer: str, choices: list[str], convention: str) -> int | None:
    if convention == "text":
        return choices.index(answer) if answer in choices else None
    first = 1 if convention == "index_from_1" else 0
    index = int(float(answer)) - first
    return index if 0 <= index < len(choices) else None
