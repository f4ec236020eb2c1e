"""Files whose columns could be taken for something that they are not."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas
import pyarrow as pa
import pytest

from prmflow.cli.data import convert
from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED
from prmflow.data.collection import collect
from prmflow.data.problems import NO_FINAL_ANSWER
from prmflow.data.sources import read_file
from prmflow.data.step_labels import SHEPHERD_TAG
from prmflow.domains.math.problems import MathDomain
from support import TESTS
from support.commands import in_process, prmflow

FILES = TESTS / "fixtures/cases/files"
MATH = MathDomain()
ALTERNATING = [[True, True], [True, False]] * 3


def read(path, **params):
    return collect(PrepareParams(data=str(path), **params), MATH)


def answers(path, **params):
    return [problem.answer for problem in read(path, **params).problems]


@pytest.fixture
def file_of(tmp_path):
    def write(*rows):
        """Gives each row a question, unless it has a prompt."""
        rows = [row if "prompt" in row else {"question": f"Number {n}?"} | row for n, row in enumerate(rows)]
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "a.jsonl"

    return write


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("unit_in_brackets.jsonl", None, ["14", "4.5"]),
        ("model_answer_beside_target.jsonl", "target", ["12", "18", "4"]),
        ("worked_solution_as_gold.jsonl", "reference_solution", ["13", "15"]),
        ("null_answer_gold_in_label.jsonl", None, ["B"]),
        ("column_gt.jsonl", None, ["23"]),
        ("column_correct.jsonl", None, ["B"]),
    ],
)
def test_the_gold_answers_accept_the_right_values(name, column, expected):
    golds = answers(FILES / name, answer_column=column)
    assert [MATH.grade(*pair) for pair in zip(golds, expected, strict=True)] == [True] * len(expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tagged_steps_with_value_list.jsonl", [[True, False]]),
        ("trl_capitals.jsonl", ALTERNATING),
        ("trl_first_row_no_labels.json", ALTERNATING[1:]),
        ("trl_from_pandas.csv", ALTERNATING),
        ("shepherd_capitals.csv", ALTERNATING),
        ("processbench_capitals.json", [[True, True], [False], [True, False]] * 2),
    ],
)
def test_step_labels_are_read_and_converted(tmp_path, name, expected):
    assert [[label.value == 1 for label in tree.labels] for tree in read(FILES / name).labelled] == expected
    convert(FILES / name, tmp_path / "out.jsonl", "trl", "positive")
    assert [row.fields["labels"] for row in read_file(tmp_path / "out.jsonl")] == expected


def test_a_first_row_with_no_labels_is_listed():
    [row] = read(FILES / "trl_first_row_no_labels.json").skipped
    assert (row["where"][-6:], "labels" in row["reason"]) == ("item 1", True)


def test_a_list_in_a_cell_gives_its_items(tmp_path):
    assert read(FILES / "list_in_a_cell.csv").problems[0].extra[LOGGED] == ["The answer is 31.", "The answer is 0."]
    steps = ["It's \\frac{1}{2}, 'so' 'to' say.\n" * 3, 'Say "1".']
    rows = [{"prompt": "Q", "completions": steps, "labels": [True, False]}]
    pa.Table.from_pylist(rows).to_pandas().to_csv(tmp_path / "numpy.csv")
    assert [(each.node[-1], each.value) for each in read(tmp_path).labelled[0].labels] == [(steps[0], 1), (steps[1], 0)]


def test_an_interval_is_no_list_and_a_cut_list_is_no_solution(tmp_path):
    rows = [{"question": "A?", "answer": "[1, 2]", "responses": ["So."]}, {"question": "B?", "responses": "['a', 'b"}]
    pandas.DataFrame(rows).to_csv(tmp_path / "a.csv")
    collection = read(tmp_path)
    assert ([each.answer for each in collection.problems], len(collection.skipped)) == (["[1, 2]"], 1)


def test_two_columns_that_could_be_the_gold_and_differ_are_refused(file_of):
    with pytest.raises(InputError, match=r"line 1: .*'14'.*`answer`.*'12'.*`target`.* 2 .* 3 .*answer_column"):
        read(FILES / "model_answer_beside_target.jsonl")
    with pytest.raises(InputError, match="`label`"):
        read(file_of({"answer": 7, "label": 7}, {"answer": 9, "label": 8}))


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"answer": "0.5", "gt": "\\frac12"}, "0.5"),
        ({"answer": "So 2 + 2 = 4.\n#### 4", "final_answer": 4}, "4"),
        ({"answer": "B", "answer_index": 1, "choices": ["7", "8"]}, "B"),
        ({"answer": 5, "label": "algebra", "output": "6"}, "5"),
        ({"answer": None, "target": 3}, "3"),
    ],
)
def test_columns_that_agree_or_mean_something_else_are_no_rivals(file_of, row, answer):
    assert answers(file_of(row)) == [answer]


def test_working_with_no_final_answer_is_no_gold(file_of):
    golds = ["There are 3 x 5 = 15 melons. Then 15 - 2 = 13 remain.", "f(x) = x for all x, or f(x) = 0 for all x"]
    collection = read(file_of(*({"answer": gold} for gold in golds)))
    assert [each.answer for each in collection.problems] == golds[1:]
    assert [(row["where"][-6:], row["reason"]) for row in collection.skipped] == [("line 1", NO_FINAL_ANSWER)]


@pytest.mark.parametrize(
    ("golds", "odd"),
    [
        (["Counting and Probability", "Geometry"], 2),
        (["train/algebra_12.json"], 1),
        (["B", "(C)"], 2),
        ([True, False] * 10, 20),
        (["14 (buttons)", "\\sqrt{2}", "east", "x + y", "\\text{Evelyn}"], None),
    ],
)
def test_golds_that_no_policy_would_give_are_warned_of(file_of, capsys, golds, odd):
    read(file_of(*({"answer": gold} for gold in golds)))
    said = capsys.readouterr().err
    assert (f" {odd} " in said and "prepare.answer_column" in said) if odd else said == ""


def test_step_labels_under_other_names_are_not_passed_over(file_of, capsys):
    read(FILES / "step_labels_ignored.jsonl")
    said = capsys.readouterr().err
    assert "model_output_step_format, model_output_solution_first_error_step" in said
    assert "ProcessBench (problem, steps, label)" in said
    read(file_of({"prompt": "Q", "completions": ["a", "b"], "label": [True, False]}))
    assert ": label." in capsys.readouterr().err
    with pytest.raises(InputError, match=r"answer_column.*TRL stepwise \(prompt, completions, labels\)"):
        read(file_of({"steps": ["a", "b"], "ratings": [1, 0]}))
    with pytest.raises(InputError, match=r"OpenRLHF \(input, value\)"):
        read(file_of({"text": f"Step 1: a {SHEPHERD_TAG}", "signs": ["+"], "values": [1]}))


def test_labels_of_1_and_minus_1_do_not_leave_only_the_right_steps(file_of):
    rows = [{"prompt": "Q", "completions": ["a", "b"], "labels": labels} for labels in ([1, 1], [1, -1])]
    with pytest.raises(InputError, match=r"line 2: .*label"):
        read(file_of(*rows))


def test_show_names_the_columns_that_it_did_not_use():
    assert "pred" in prmflow("data", "show", "column_gt.jsonl", cwd=FILES).stderr


@pytest.mark.parametrize(
    ("name", "command"),
    [("column_gt.jsonl", "run"), ("worked_solution_as_gold.jsonl", "data show data/worked_solution_as_gold.jsonl")],
)
def test_init_suggests_a_run_only_if_it_could_read_the_data(tmp_path, name, command):
    assert in_process("init", "w", "--data", FILES / name, cwd=tmp_path).endswith(f" {command}\n")


def test_a_misspelt_data_set_is_not_blamed_on_the_network(tmp_path):
    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        program = "from prmflow.data.sources import read_hub; next(read_hub('some/gsm8kk'))"
        env = os.environ | own | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        result = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
        server.shutdown()
    message = result.stderr.splitlines()[-1]
    assert ("prepare.hub" in message, "connection" in message) == (True, False)
