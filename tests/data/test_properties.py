"""Seeded property tests: no input crashes a reader or the grader, hangs it, or loses a row unreported."""

import csv
import gzip
import io
import json
from contextlib import suppress
from functools import partial

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from prmflow import InputError
from prmflow.config.data_stages import PolicyParams, PrepareParams
from prmflow.core.labels import labelled_path, solutions_of
from prmflow.core.problem import Problem
from prmflow.core.steps import MARK, split_into_spans
from prmflow.core.tree import Label, Rollout, Tree
from prmflow.data.chat.messages import ROLES
from prmflow.data.collection import read_sources
from prmflow.data.formats import FORMATS, detect, read_records
from prmflow.data.records import json_rows
from prmflow.data.rows import Leftovers, Row
from prmflow.data.sources import read_file
from prmflow.data.writers import WRITERS, write_labels
from prmflow.domains.math import equivalence, problems
from prmflow.domains.math.answers import listed_values, normalize
from prmflow.domains.math.quantities import stated_quantity
from prmflow.domains.prompt import Prompt

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

MATH = problems.MathDomain()
PIECES = [
    *("\\boxed{", "}", "{", "The answer is ", "####", "A:", "\\frac", "\\text{", "\\pm", "\\sqrt", " and ", "$", "**"),
    *("<think>", "</think>", "Step 1:", "Thought:", "\n", "\n\n", "\r\n", " ", "\t", ",", ";", '"', ".", "%", ":", "="),
    *("0", "12", "1/2", "3,4", "-", "e", "½", "²", "\N{ARABIC-INDIC DIGIT THREE}", "(", ")", "[", "]", "one", "pm"),
]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)
NAMES = sorted(
    {name for kind in FORMATS for name in kind.columns}
    | {"answer", "choices", "response", "numbers", "body", "reward_model", "ground_truth", "role", "content", "text"}
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
    max_leaves=5,
)
MESSAGE_FIELDS = ["role", "type", "content", "parts", "text", "tool_calls", "function", "name", "thinking", "choices"]
ROW_FIELDS = [
    "messages",
    "prompt",
    "input",
    "output",
    "response",
    "system",
    "tools",
    "passed",
    "labels",
    "error",
    "task_id",
]
WORDS = st.text("abc é€,;\"'\t\n", max_size=10).map(lambda text: f"w{text}w")
ANSWERS = st.sampled_from(["025", "1/2", "3,4", "2.50", "-7", "\\frac{a}{b}", "1e5", "café"])


@pytest.fixture(autouse=True)
def no_algebra(monkeypatch):
    """Its workers have a time limit, and tests of their own."""
    monkeypatch.setattr(equivalence, "compare_symbolically", lambda gold, answer: False)


def read(path):
    return read_sources([read_file(path)], PrepareParams(), MATH, path)


def accounted_for(collection):
    return sum(map(len, collection.copies)) + len(collection.skipped)


@given(st.lists(st.tuples(WORDS, ANSWERS), min_size=1, max_size=4), st.data())
def test_a_file_gives_the_same_problems_however_it_was_saved(tmp_path, pairs, data):
    rows = [[f"{number} {question}", answer] for number, (question, answer) in enumerate([*pairs, ("last", "0.5")])]
    header = data.draw(st.sampled_from([["question", "answer"], [" Problem", "Final Answer"], ["INPUT", "target"]]))
    kind, title = data.draw(st.sampled_from([",", ";", "\t", "json", "xlsx", "parquet"])), data.draw(st.booleans())
    table, records = (
        [*[["My quiz, week 3"], []] * title, header, [], *rows],
        [dict(zip(header, row, strict=True)) for row in rows],
    )
    path = tmp_path / f"problems.{kind if len(kind) > 1 else 'csv'}"
    if kind == "xlsx":
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.save(path)
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        text = io.StringIO()
        if kind == "json":
            text.write("\n".join(json.dumps(each, ensure_ascii=False, indent=title or None) for each in records))
        else:
            csv.writer(text, delimiter=kind).writerows(table)
        encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
        content = text.getvalue().encode(encoding := data.draw(st.sampled_from(encodings)))
        path.write_bytes(gzip.compress(content) if data.draw(st.booleans()) else content)
    try:
        assert [[each.question, each.answer] for each in read(path).problems] == rows
    except InputError as error:
        assert (encoding, "prepare.encoding" in str(error)) == ("cp1252", True)  # noqa: PT017


@given(
    st.binary(max_size=60) | TEXT.map(str.encode),
    st.sampled_from([b"", b"question,answer\n", b'{"question": ', b"\xff\xfe"]),
    st.sampled_from(["json", "csv", "txt", "xlsx", "parquet"]),
)
def test_any_bytes_are_read_or_refused_with_the_files_name(tmp_path, content, start, suffix):
    (path := tmp_path / f"problems.{suffix}").write_bytes(start + content)
    try:
        found = bool(read(path).problems)
    except InputError as error:
        found = path.name in str(error)
    assert found


@given(st.lists(st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=3), max_size=4), TEXT, VALUES)
def test_every_row_becomes_a_problem_or_is_listed(others, question, answer):
    records = [
        {"question": "Sound?", "answer": "1"},
        *({"question": question, "answer": answer} | each for each in others),
        *others,
    ]
    rows = (Row(fields, f"row {number}") for number, fields in enumerate(records))
    with suppress(InputError):
        assert accounted_for(read_sources([rows], PrepareParams(), MATH, "rows")) == len(records)


@given(st.sampled_from([kind for kind in FORMATS if kind.read and kind.columns]), st.data())
def test_every_row_of_labels_becomes_a_tree_or_is_listed(kind, data):
    fields, leftovers = {name: data.draw(VALUES) for name in kind.columns}, Leftovers()
    assert len(list(read_records(kind, [Row(fields, "row")], leftovers))) + len(leftovers.rows) == 1


MESSAGES = st.recursive(
    st.none()
    | st.integers(0, 1)
    | st.sampled_from([*ROLES, "text", "tool_use", "tool_result", "reasoning", "So.", "[]"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(MESSAGE_FIELDS), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300)
@given(
    st.dictionaries(st.sampled_from(ROW_FIELDS), MESSAGES, max_size=2),
    st.dictionaries(st.sampled_from(MESSAGE_FIELDS), MESSAGES, max_size=2),
)
def test_every_log_becomes_a_tree_or_is_listed(row, message):
    sound = {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}], "passed": True}
    odd = sound | {"messages": [sound["messages"][0], sound["messages"][1] | message]} | row
    collection = read_sources(
        [iter([Row(each, "row") for each in (*[sound] * 20, odd)])], PrepareParams(), MATH, "rows"
    )
    assert len(collection.labelled) + len(collection.skipped) == 21


@given(st.lists(st.dictionaries(st.just("a"), st.tuples(st.none(), VALUES)), max_size=4), st.data())
def test_json_is_read_alike_in_every_layout(records, data):
    dump = partial(json.dumps, indent=data.draw(st.sampled_from([None, 0, 2])))
    text = data.draw(st.sampled_from([dump(records), "\n".join(map(dump, records)), "".join(map(dump, records))]))
    rows = json_rows(io.StringIO(text), "file", past_faults=data.draw(st.booleans()))
    assert json.dumps([row.fields for row in rows]) == json.dumps(records)


@given(
    TEXT, st.sampled_from(["line", "paragraph", "pattern", "thought_expression"]), st.sampled_from(["scored", "hidden"])
)
def test_steps_join_to_their_text_and_none_is_blank(text, steps, thinking):
    assume(MARK not in text)  # It is taken out of what a policy wrote.
    for pieces in (
        Prompt(PolicyParams(steps=steps, thinking=thinking), MATH).steps_of(text),
        split_into_spans(text, 2),
    ):
        assert "".join(pieces).rstrip() == text.rstrip()
        assert all(piece.strip() for piece in pieces)


@settings(max_examples=300)
@given(TEXT, TEXT)
def test_any_text_has_an_answer_or_none_and_any_two_answers_a_verdict(text, gold):
    answer = MATH.extract(text)
    assert answer is None or answer.strip() == answer != ""
    assert MATH.grade(gold, text) in (True, False)
    assert MATH.grade(text, text) == bool(normalize(text))


@given(TEXT, ANSWERS, st.sampled_from(["\\boxed{%s}", "The answer is %s.", "#### %s"]))
def test_the_answer_is_found_after_any_working(working, answer, form):
    assume(form % answer != "#### café")  # A word after the mark is a Markdown heading.
    working = working if "boxed" in form else working.replace("\\boxed", "")
    assert MATH.extract(f"{working}\nSo far, so good.\n{form % answer}") == answer


@pytest.mark.parametrize(
    "piece",
    [
        *PIECES,
        "1 = ",
        "a = ",
        "\\boxed{1} ",
        "\\boxed{1} x = ",
        "answer is not ",
        "word ",
        "\nQ: ",
        " for all x",
        '"answer": ',
        "#",
    ],
)
def test_no_repeated_piece_hangs_the_grader(piece):
    """A pattern that backtracks would take hours on these."""
    for text in (piece * 5000 + "!", f"The answer is 1{piece * 5000}!", f"\\boxed{{1}}{piece * 5000}!\\boxed{{2}}"):
        assert not MATH.grade("77", MATH.extract(text) or "")
    for length in (90, 1900):
        text = f"1{piece * length}"[:length] + "!?"
        assert (stated_quantity(normalize(text)), MATH.grade("77", text), bool(listed_values(normalize(text)))) == (
            None,
            False,
            True,
        )


@given(
    st.lists(WORDS, min_size=1, max_size=4),
    st.integers(-1, 3),
    st.sampled_from(sorted(WRITERS)),
    st.sampled_from(["jsonl", "json", "parquet"]),
)
def test_step_labels_survive_each_format(tmp_path, steps, error, to, suffix):
    values = [1.0] * len(steps) if not 0 <= error < len(steps) else [1.0] * error + [0.0]
    [solution] = solutions_of(labelled_path(Problem("Why?", ""), steps, values, "test"))
    write_labels(path := tmp_path / f"labels.{suffix}", [WRITERS[to](solution, "positive")])
    [(tree, _)] = read_records(*detect(read_file(path)), Leftovers())
    [back] = solutions_of(tree)
    assert ([step.strip() for step in back.steps], back.first_error()) == (list(solution.steps), solution.first_error())


@given(
    st.lists(st.tuples(st.lists(TEXT, max_size=2), st.lists(TEXT, max_size=2), st.none() | st.booleans()), max_size=4)
)
def test_a_tree_survives_being_stored(draws):
    rollouts = [
        Rollout(tuple(start), tuple(steps), "finished", 1, "p", 0, None, right) for start, steps, right in draws
    ]
    tree = Tree(Problem("Why?", "1"), rollouts, [Label(each.path, 0.5, 2, "test") for each in rollouts])
    back = Tree.from_record(json.loads(json.dumps(tree.to_record())))
    assert (back.problem, back.rollouts, back.labels) == (tree.problem, tree.rollouts, tree.labels)
