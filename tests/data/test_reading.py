import datetime
import gzip
import io
import json
import re

import openpyxl
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED
from prmflow.data.builtin import builtin_problems
from prmflow.data.collection import collect
from prmflow.data.records import json_rows
from prmflow.domains.math.problems import MathDomain
from support.commands import prmflow

ROWS = [{"question": "One, two?", "answer": "025", "topic": "a"}, {"question": "Half?", "answer": "1/2", "topic": "b"}]


def read(path, **params):
    return collect(PrepareParams(data=str(path), **params), MathDomain())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


WRITERS = {
    "lines.jsonl": lambda path: write_rows(path, ROWS),
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "table.csv": lambda path: path.write_text('question,answer,topic\n"One, two?",025,a\n\nHalf?,1/2,b\n'),
    "excel.csv": lambda path: path.write_bytes(b"\xef\xbb\xbfProblem; Target ;Topic\r\nOne, two?;025;a\r\nHalf?;1/2;b"),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 2, "data": ROWS})),
    "pretty.json.gz": lambda path: path.write_bytes(
        gzip.compress("".join(json.dumps(row, indent=1) for row in ROWS).encode())
    ),
    "titled.txt": lambda path: path.write_text(
        'Quiz "one\n\nProblem Text\tFinal Answer\ttopic\nOne, two?\t025\ta\n\t\t\nHalf?\t1/2\tb\n', "utf-16"
    ),
    "pandas.json": lambda path: pandas.DataFrame(ROWS).to_json(path),
    "table.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_problems(tmp_path, name):
    WRITERS[name](tmp_path / name)
    problems = read(tmp_path / name).problems
    assert [{"question": each.question, "answer": each.answer, **each.extra} for each in problems] == ROWS


def test_a_hub_data_set_keeps_its_own_test_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    (tmp_path / "empty").mkdir()
    write_rows(tmp_path / "set/train.jsonl", ROWS[:1])
    write_rows(tmp_path / "set/test.jsonl", ROWS[1:])
    collection = read(tmp_path / "empty", hub=[str(tmp_path / "set")])
    assert [(each.answer, collection.marks.held_out(each) == "test") for each in collection.problems] == [
        ("025", False),
        ("1/2", True),
    ]


def test_duplicates_and_unusable_rows_are_counted(tmp_path):
    pairs = [("Add 1 and 2.", 3), ("add 1  and 2", "3.0"), ("Add 1 and 3.", 4), ("Odd", 1), ("Odd", 2), ("None", None)]
    collection = read(write_rows(tmp_path / "a.jsonl", [{"question": q, "answer": a} for q, a in pairs]))
    assert [each.answer for each in collection.problems] == ["3", "4"]
    assert collection.duplicates == 1
    assert {row["where"][-1]: row.get("answers") for row in collection.skipped} == {
        **dict.fromkeys("45", "'1' and '2'"),
        "6": None,
    }


def test_show_prints_each_row_as_it_was_understood_and_lists_the_rest(tmp_path):
    rows = [*ROWS, ROWS[0], {"question": "No key"}, {"question": "Open", "answer": "\\frac{1}{"}]
    result = prmflow("data", "show", write_rows(tmp_path / "a.jsonl", rows).name, "--json", cwd=tmp_path)
    shown = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(each["answer"], each.get("duplicate_of")) for each in shown] == [
        ("025", None),
        ("1/2", None),
        ("025", "a.jsonl, line 1"),
    ]
    assert re.findall(r"line (\d): .*answer", result.stderr) == ["4", "5"]


def test_show_names_the_steps_that_were_read_as_wrong(tmp_path):
    rows = [{"prompt": "Q", "completions": ["1 + 1 = 2.", "2 + 1 = 4."], "labels": [True, False]}]
    result = prmflow("data", "show", write_rows(tmp_path / "a.jsonl", rows).name, "--json", cwd=tmp_path)
    assert json.loads(result.stdout) == {"question": "Q", "answer": "", "step_labels": 2, "wrong_steps": ["2 + 1 = 4."]}


def test_unusable_step_labels_are_not_told_to_bring_answers(tmp_path):
    rows = [{"prompt": "Q", "completions": ["So."], "labels": ["correct"]}]
    with pytest.raises(InputError, match=r"labels\.0 .*TRL"):
        read(write_rows(tmp_path / "a.jsonl", rows))


@pytest.mark.parametrize(
    ("delimiter", "given", "params", "expected"),
    [
        (";", ["2,5", "7", "1.250", "1.234,56"], {}, ["2.5", "7", "1250", "1234.56"]),
        (";", ["3,4", "2.5"], {}, None),
        (";", ["3,4", "1/2"], {"decimal_comma": False}, None),
        (";", ["3,4", "1/2", "025"], {"decimal_comma": True}, ["3.4", "1/2", "025"]),
        ("\t", ["3,4", "025", "1,250", "1,0"], {}, None),
        ("\t", ["0,125", "2,5"], {}, ["0.125", "2.5"]),
    ],
)
def test_decimal_commas(tmp_path, delimiter, given, params, expected):
    lines = [f"question{delimiter}answer", *(f"Number {number}?{delimiter}{cell}" for number, cell in enumerate(given))]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    assert [each.answer for each in read(tmp_path / "a.csv", **params).problems] == (expected or given)


def test_json_numbers_keep_their_spelling(tmp_path):
    answers = ["2.50", "1e-7", "12345678901234567890.5", "0"]
    (tmp_path / "a.json").write_text("".join(f'{{"question": "Is it {each}?", "answer": {each}}}' for each in answers))
    assert [each.answer for each in read(tmp_path / "a.json").problems] == answers


@pytest.mark.parametrize(
    ("text", "places"),
    [
        ('{"a": 1}{"a": 2}\n\n{\n "a": 3\n}\n{"a": 4}', ["line 1", "line 1", "line 3", "line 6"]),
        ('\n[{"a": 1}\n,{"a": 2}]\n[{"a": 3}]', ["line 2, item 1", "line 3, item 2", "line 4, item 3"]),
        ('\ufeff{"a": 1},\n\ufeff{"a": 2}\n\x1a', ["line 1", "line 2"]),
    ],
)
def test_json_files_may_be_concatenated(text, places):
    assert [row.where.removeprefix("a, ") for row in json_rows(io.StringIO(text), "a")] == places


def test_a_line_that_was_cut_short_is_passed_without_reading_ahead():
    file = io.StringIO('{"a": "cut\n{"a": 1}\n{"a": 2}')
    rows = json_rows(file, "a", past_faults=True)
    assert (bool(next(rows).fault), next(rows).fields, file.read()) == (True, {"a": 1}, '{"a": 2}')


def test_a_workbook_is_read_as_its_author_sees_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this file"])
    sheet = book.create_sheet("Test")
    cells = [(25, "000"), (0.4, "0%"), (0.1 + 0.2, "0.0"), (datetime.time(4, 30), "h:mm"), ("#DIV/0!", "@")]
    for row in (["Week 3"], [], [None, "Question", "Answer"]):
        sheet.append(row)
    for number, (value, layout) in enumerate([*cells, (datetime.date(2025, 1, 2), "d/m")]):
        sheet.append([None, f"Number {number}?", value])
        sheet.cell(sheet.max_row, 3).number_format = layout
    book.save(tmp_path / "a.xlsx")
    collection = read(tmp_path / "a.xlsx")
    assert ([each.answer for each in collection.problems], len(collection.marks.splits)) == (
        ["025", "40%", "0.3", "4:30"],
        4,
    )
    assert {row["where"][-5:]: "date" in row["reason"] for row in collection.skipped} == {"row 8": False, "row 9": True}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"question": "q", "answer": 1}\n{"question": ', "line 2: .*JSON"),
        ("a.jsonl", '{"text": "q", "answer": 1}', "prepare.question_column"),
        ("a.jsonl", "[1, 2]", "item 1: .* 1"),
        ("a.jsonl", "", r"a\.jsonl: .*rows"),
        ("a.csv", "question,answer\nOne, two?,3", "line 2: .*','"),
        ("a.csv", "question;answer\nA pair?;3,4\nHalf?;1/2", r"line 2: 3,4 .*prepare\.decimal_comma"),
        ("a.csv", "question;answer\n" + "A?;3,4\n" * 9 + "B?;2.5", r"prepare\.decimal_comma"),
        ("a.csv", "question;answer\nMany?;1,250", "line 2: 1,250 .*thousands.*decimal_comma"),
        ("a.csv", "question,answer,Answer\nq,1,2", "line 2: .*'Answer'"),
        ("a.csv", 'question,answer\n"Open,1\nNext,2', "line 2: .*quotes"),
        ("a.csv", "question,answer\nСколько?,1".encode("cp1251"), r"prepare\.encoding"),  # noqa: RUF001
        ("a.csv", "question,A,B,C,answer\nq,7,8,9,2", r"line 2: .*prepare\.choice_answer"),
        ("a.json", '[{"question": "q", "answer": 1},', "line 1: .*array"),
        pytest.param("a.json", '{"question": "' + "a" * 2**24 + '"}', "line 1: .*16,777,216", id="long string"),
        pytest.param("a.csv", "question,answer\n" + "a" * 2**25, "line 2: .*16,777,216", id="long line"),
        pytest.param("a.json", '{"a":' * 201 + "1" + "}" * 201, "line 1: .* 200 ", id="deep"),
        pytest.param("a.json", "[" * 10**6, "line 1: .* 200 ", id="very deep"),
        ("a.csv", 'question,answer\nRoots?,"3,4"\nRate?,"0,125"\nHalf?,1/2', "line 3: 0,125 .*decimal_comma"),
        ("a.jsonl", '{"question": "Half?", "answer": "\\frac{1}{2}"}', "line 1 .*LaTeX"),
        ("a.xlsx", "text", r"a\.xlsx "),
        ("a.parquet", "text", r"a\.parquet "),
        ("a.docx", "text", r"a\.docx .*\.jsonl"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_a_story_goes_before_its_question_and_a_column_of_row_numbers_is_no_question(tmp_path):
    row = {"Question": 1, "Context": "Tom has 3.", "Problem": "How many?", "Answer": 3}
    assert read(write_rows(tmp_path / "a.jsonl", [row])).problems[0].question == "Tom has 3. How many?"


def test_columns_can_be_named(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"Task Text": "q", "question": "other", "key": 1}])
    [problem] = read(path, question_column="Task Text", answer_column="key").problems
    assert (problem.question, problem.answer) == ("q", "1")


@pytest.mark.parametrize(
    ("name", "count", "ending", "answer"),
    [
        ("mawps/multiarith.jsonl", 580, "how many pieces do they have left?", "39"),
        ("mawps/cv_fold0_dev.csv", 373, "56 books in each of his 9 bookshelves , how many books", "504.0"),
        ("gsm8k/test.jsonl", 1319, "at the farmers' market?", "18"),
        ("svamp/SVAMP.json", 1000, "on each pack. How much", "51.0"),
        ("math_train/train.parquet", 7493, "without lifting your pencil", "0"),
        ("math_train/extracted_problems_and_answers.json", 7496, "", "\\frac{1}{4}"),
        ("math500/test.jsonl", 500, "polar coordinates", "\\left( 3, \\frac{\\pi}{2} \\right)"),
    ],
)
def test_public_problem_sets(public_data, name, count, ending, answer):
    problems = read(public_data / name).problems
    assert (len(problems), problems[0].answer) == (count, answer)
    assert ending in problems[0].question


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["7", "vitamin D. 2"], "answer": 1},
        {"choices": ["A. 7", "B. vitamin D. 2"], "answer": "vitamin D. 2"},
        {"A": "7", "B": "vitamin D. 2", "C": None, "answer": "B) vitamin D. 2"},
        {"choices": "['7', 'vitamin D. 2']", "answer": "2"},
        {"option1": "7", "option2": "vitamin D. 2", "answer": "2"},
        {"choices": "['7' 'vitamin D. 2']", "answer": "B"},
        {"options": "A) 7 B) vitamin D. 2", "Answer": "b"},
        {"choices": {"label": ["A", "B"], "text": ["7", "vitamin D. 2"]}, "answer": "B"},
    ],
)
def test_multiple_choice(tmp_path, fields):
    [problem] = read(write_rows(tmp_path / "a.jsonl", [{"question": "Which?", **fields}])).problems
    assert (problem.question, problem.answer) == ("Which?\nA) 7\nB) vitamin D. 2\nAnswer with a letter.", "B")


@pytest.mark.parametrize(
    ("name", "count", "answer"), [("sat_math", 32, "A"), ("mmlu_stem", 3000, "C"), ("amc23", 40, "27.0")]
)
def test_public_held_out_sets(public_data, tmp_path, name, count, answer):
    (tmp_path / "held_out").mkdir()
    (tmp_path / f"held_out/{name}.jsonl").symlink_to(public_data / f"ood/{name}.jsonl")
    problems = read(tmp_path, builtin=1).held_out[name].problems
    assert (len(problems) >= count, problems[0].answer) == (True, answer)


def test_logged_solutions_are_gathered_by_question_and_take_the_answer_from_any_file(tmp_path):
    logged = [("Half?", "One."), ("Half?", "One."), ("Other?", "Two.")]
    write_rows(tmp_path / "a.jsonl", [{"problem": question, "response": text} for question, text in logged])
    write_rows(tmp_path / "b.jsonl", ROWS[1:])
    collection = read(tmp_path)
    assert [(each.answer, each.extra[LOGGED]) for each in collection.problems] == [
        ("1/2", ["One."] * 2),
        ("", ["Two."]),
    ]
    assert collection.duplicates == 0


def test_built_in_problems_have_true_steps_and_vary():
    problems = builtin_problems(500)
    for problem in problems:
        *working, last = problem.extra["steps"]
        sums = [re.search(r"(\d+ [-+*/] \d+) = (\d+)", step).groups() for step in working]
        assert all(eval(expression) == int(result) for expression, result in sums)
        assert last == f"The answer is {sums[-1][1]}." == f"The answer is {problem.answer}."
    assert {len(problem.extra["steps"]) for problem in problems} == {3, 4}
    assert len({tuple(problem.wording) for problem in problems}) > 490
    assert builtin_problems(50) == problems[:50]
