"""Reading code tasks, and `prmflow grade`."""

import gzip
import json
import re

import pytest

from prmflow.config.data_stages import CodeParams, PrepareParams
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.data.collection import collect
from prmflow.data.sources import read_file
from prmflow.domains.code.programs import CodeDomain
from prmflow.domains.code.tasks import faults_of_tests, flaw, to_task
from prmflow.domains.domain import get_domain
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.folder import Workspace
from support.coding import humaneval_rows, mbpp_rows
from support.commands import in_process, prmflow


def write_rows(path, rows):
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def grade(path, *options):
    return [json.loads(line) for line in in_process("grade", path, *options, cwd=path.parent).splitlines()]


def test_the_layouts_are_read_and_no_test_is_in_a_question(tmp_path, sandbox):
    with_setup = {"text": "Box it.", "code": "class Box:\r\n\tsize = 1", "test_setup_code": "b = Box()\r\n"}
    sanitized = {"prompt": "Pi.", "code": "def pi(): return 3.14", "test_imports": ["import math"]}
    own = {"Question": "Write neg(x).", "Tests": "assert neg(1) == -1"}
    rows = [with_setup | {"test_list": ["assert b.size"]}, sanitized | {"test_list": ["assert pi() < math.pi"]}, own]
    write_rows(tmp_path / "tasks.jsonl", [*mbpp_rows(1), *rows])
    write_rows(tmp_path / "benchmark.jsonl.gz", humaneval_rows(2))
    collection = collect(PrepareParams(data=str(tmp_path)), CodeDomain(CodeParams()))
    assert [task.question for task in collection.problems] == [
        "Write a function to double a ban.\nSignature: ban(x)",
        "Box it.\nSignature: class Box",
        "Pi.\nSignature: pi()",
        "Write neg(x).",
    ]
    assert collection.problems[1].worked_solution == "class Box:\n\tsize = 1"
    [first, _] = collection.held_out["HumanEval"].problems
    assert (first.worked_solution[:9], first.answer[-11:], collection.skipped) == ("    y = x", "check(pus)\n", [])


def test_tasks_whose_tests_cannot_be_trusted_are_reported_and_left_out(tmp_path, sandbox):
    changes = [{"code": "def bar(x): return x"}, {"test_list": ["print(1)"]}, {"test_list": []}, {"test_list": ["if"]}]
    changes += [{"test_list": ["def check(f): assert f(1)"]}]
    rows = [row | change for row, change in zip(mbpp_rows(6), [{}, *changes], strict=True)]
    collection = collect(PrepareParams(data=str(write_rows(tmp_path / "tasks.jsonl", rows))), CodeDomain(CodeParams()))
    assert len(collection.problems) == 1
    reasons = {row["where"][-1]: row["reason"] for row in collection.skipped}
    assert sorted(reasons) == list("23456")
    assert len(set(reasons.values())) == 5
    assert "assert bar(3) == 6" in reasons["2"]
    assert "entry_point" in reasons["6"]


@pytest.mark.parametrize(
    ("unseen", "fact"),
    [
        ("def test_it(tmp_path): assert f()", "test_it"),
        ("def check(candidate): assert candidate()", "entry_point"),
        ("f() == 8", "line 2"),
        ("print(f() == 8)", "line 2"),
    ],
)
def test_a_check_that_would_not_run_is_refused_also_beside_one_that_would(unseen, fact):
    assert fact in flaw(f"assert f()\n{unseen}")
    assert flaw("def test_it(x): assert f(x)\ntest_it(1)") is None


def test_data_of_the_wrong_kind_is_named_as_such(tmp_path, sandbox):
    benchmark = PrepareParams(data=str(write_rows(tmp_path / "benchmark.jsonl", humaneval_rows(1))))
    with pytest.raises(InputError, match=r"HumanEval.*prepare\.hub"):
        collect(benchmark, CodeDomain(CodeParams()))
    with pytest.raises(InputError, match=r"benchmark\.jsonl.*--preset code"):
        collect(benchmark, get_domain(Params()))


def test_own_tasks_in_a_math_workspace_are_named_as_such(tmp_path):
    path = write_rows(tmp_path / "tasks.jsonl", [{"question": "Write f.", "solution": "f = int", "tests": "assert f"}])
    with pytest.raises(InputError, match=r"tasks\.jsonl.*--preset code"):
        collect(PrepareParams(data=str(path)), get_domain(Params()))


def test_with_no_held_out_set_the_code_preset_searches_on_test(tmp_path):
    create_workspace(tmp_path / "w", "code", [write_rows(tmp_path / "tasks.jsonl", mbpp_rows(2))])
    assert Workspace(tmp_path / "w").params().search.split == "test"


def test_a_damaged_gzip_file_is_refused(tmp_path):
    path = write_rows(tmp_path / "tasks.jsonl.gz", mbpp_rows(9))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"tasks\.jsonl\.gz.*gzip"):
        list(read_file(path))


def test_grade_gives_a_verdict_a_row(tmp_path):
    rows = [{"gold": "1/2", "response": "The answer is 0.5."}, {"gold": 3, "response": "Perhaps 3"}]
    assert grade(write_rows(tmp_path / "rows.jsonl", rows)) == [
        {"correct": True, "answer": "0.5", "timed_out": False},
        {"correct": False, "answer": None, "timed_out": False},
    ]


@pytest.mark.usefixtures("bubblewrap")
def test_grade_runs_code_and_stops_at_a_bad_row_before_any_verdict(tmp_path):
    rows = [{"tests": "assert f() == 1", "response": text} for text in ("```python\nf = lambda: 1\n```", "f = int", "")]
    verdicts = grade(write_rows(tmp_path / "rows.jsonl", rows), "--domain", "code")
    assert [each["correct"] for each in verdicts] == [True, False, False]
    assert re.match(r"AssertionError.*assert f\(\) == 1", verdicts[1]["reason"])
    write_rows(tmp_path / "rows.jsonl", [*rows, {"tests": "assert f()"}])
    result = prmflow("grade", "rows.jsonl", "--domain", "code", cwd=tmp_path, status=2)
    assert result.stdout == ""
    assert re.search("line 4.*`response`", result.stderr)


@pytest.mark.usefixtures("bubblewrap")
def test_humaneval_references_pass_and_recorded_verdicts_are_met(public_data, tmp_path):
    tasks = {row.fields["task_id"]: row.fields for row in read_file(public_data / "humaneval/HumanEval.jsonl.gz")}
    samples = [row.fields for row in read_file(public_data / "model_outputs/humaneval_davinci002_results.jsonl")]
    bodies = [(task, task["canonical_solution"]) for task in tasks.values()]
    bodies += [(tasks[each["task_id"]], each["completion"]["choices"][0]["text"]) for each in samples]
    rows = [{"tests": f"{t['test']}\ncheck({t['entry_point']})", "response": t["prompt"] + body} for t, body in bodies]
    verdicts = [each["correct"] for each in grade(write_rows(tmp_path / "rows.jsonl", rows), "--domain", "code")]
    assert verdicts[:164] == [True] * 164
    assert sum(ours == each["passed"] for ours, each in zip(verdicts[164:], samples, strict=True)) >= 0.99 * 492


@pytest.mark.parametrize(("name", "count"), [("mbpp.jsonl", 974), ("sanitized-mbpp.json", 427)])
def test_both_layouts_of_mbpp_are_read_with_their_set_up_code(public_data, sandbox, name, count):
    rows = list(read_file(public_data / "mbpp" / name))
    tasks = [to_task(row, PrepareParams()) for row in rows]
    assert (len(tasks), any("\r" in task.worked_solution + task.answer for task in tasks)) == (count, False)
    needy = [
        t
        for t, row in zip(tasks, rows, strict=True)
        if row.fields.get("test_setup_code") or row.fields.get("test_imports")
    ]
    assert set(faults_of_tests(needy, sandbox)) == {None}
