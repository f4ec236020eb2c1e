import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from prmflow import InputError
from prmflow.core.errors import RunError
from prmflow.core.problem import Problem
from prmflow.core.tree import Rollout, Tree
from prmflow.domains.math import symbolic
from prmflow.domains.math.problems import MathDomain
from prmflow.domains.math.symbolic import Workers
from prmflow.evaluation.held_out import collect_samples
from support.answer_kinds import KINDS
from support.scripted import Scripted

MATH = MathDomain()


def is_right(gold, response):
    answer = MATH.extract(response)
    return answer is not None and MATH.grade(gold, answer)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("So it is 3.\nThe answer is 2.5.\n\n", "2.5"),
        ("First \\boxed{1}, then $\\boxed{\\frac{a}{\\{b}}$.", "\\frac{a}{\\{b}"),
        ("work\n#### 1,200", "1,200"),
        ("**Answer:** 14 cats. Done", "14 cats"),
        ("#### Step one\n3 + 4 = 7", None),
        ("We get 3 + 4 = 7, so", None),
        ("It is \\boxed{4", None),
        ("The answer is", None),
        ("The roots are $\\boxed{2}$ and $\\boxed{-1}$.", "2, -1"),
        ("So \\boxed{3}. No, I slipped: the answer is 5.", "5"),
        ("So \\boxed{3}. That answer is correct.", "3"),
        ("The answer is 5, because 2 + 3 = 5. This answer is reasonable.", "5"),
        ("If the answer is 6, then", None),
        ("The answer is not 6", None),
        ("Put it in \\boxed{}.\n**Final Answer**\n$$\n\\frac{1}{2}\n$$", "\\frac{1}{2}"),
        ("<answer>x**2</answer>", "x^2"),
        ("The answer is 4:30 p.m. on Monday.", "4:30 p.m"),
        ("A: 3\nB: 4", None),
        ("\\boxed{42}\n\n#### 3. Check\nIt works.", "42"),
        ("\\[\\boxed{2}\\]\nand\n\\[\\boxed{3}\\]", "2, 3"),
        ("\\boxed{3}. Wait, that is wrong. The answer is 5 apples.", "5 apples"),
        ("**Answer:** After 3 days, Tom has **42** apples.", "42"),
        ("The correct option is B.<|im_end|>", "B"),
        ("So she has 9. #### 9", "9"),
    ],
)
def test_extraction(text, answer):
    assert MATH.extract(text) == answer


@pytest.mark.parametrize(("gold", "same", "different"), KINDS, ids=[gold for gold, *_ in KINDS])
def test_equivalence_from_any_thread(gold, same, different):
    with ThreadPoolExecutor(1) as thread:
        verdicts = {answer: thread.submit(MATH.grade, gold, answer).result() for answer in (*same, *different)}
    assert verdicts == dict.fromkeys(same, True) | dict.fromkeys(different, False)


def test_equal_answers_vote_together():
    answers = ["0.5", "\\frac{1}{2}", "2", "it is 1/2 cup", "\\frac{\\sqrt{4}}{4}", "2, 3", "3 and 2", "50%"]
    rollouts = [Rollout((), (each,), "finished", 1, "", 0, each, False) for each in answers]
    votes = [sample.vote for sample in collect_samples(Tree(Problem("?", "1"), rollouts), MATH).samples]
    assert votes == [0, 0, 1, 0, 0, 2, 2, 0]


def test_too_many_time_outs_stop_the_sampling(monkeypatch):
    monkeypatch.setattr(MathDomain, "grade", lambda *_: None)
    assert [each.correct for each in Scripted().sample(range(10))] == [None] * 10
    with pytest.raises(InputError, match=r"\b11\b.*\b11\b.*runtime\.grader_timeouts"):
        Scripted().sample(range(11))


def test_a_time_out_is_not_a_wrong_answer_and_the_grader_goes_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "TIMEOUT_SECONDS", 0.5)
        assert MATH.grade("2", "\\sum_{k=1}^{10^9} \\sin(k^2)") is None
    assert MATH.grade("2y", "y + y") is True


def test_agreement_with_the_verdicts_recorded_for_gsm8k(public_data):
    rows = map(json.loads, (public_data / "gsm8k/example_model_solutions.jsonl").read_text().splitlines())
    agreements = [
        is_right(MATH.extract(row["ground_truth"]), entry["solution"]) == entry["is_correct"]
        for row in rows
        for entry in row.values()
        if isinstance(entry, dict)
    ]
    assert len(agreements) == 5276
    assert all(agreements)


def test_each_math500_solution_matches_its_own_answer(public_data):
    rows = [json.loads(line) for line in (public_data / "math500/test.jsonl").read_text().splitlines()]
    assert [row["answer"] for row in rows if not is_right(row["answer"], row["solution"])] == []


GRADES_AT_ONCE = """
import multiprocessing
from prmflow.domains.math.problems import MathDomain

def check(number):
    return MathDomain().grade(f"{number + 2}y", f"{number}y + y + y") and not MathDomain().grade("2y", f"{number}y^2")

print("started", check(1), flush=True)
with multiprocessing.get_context("fork").Pool(2) as daemons:
    print(all(daemons.map(check, range(2, 12), chunksize=1)))
"""


@pytest.mark.parametrize("script", ["script.py", "-"])
def test_a_script_with_no_main_guard_runs_once_and_may_grade_in_forked_daemons(tmp_path, script):
    (tmp_path / "script.py").write_text(GRADES_AT_ONCE)
    options = {"input": GRADES_AT_ONCE, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 120}
    result = subprocess.run([sys.executable, script], **options)
    assert (result.stdout, result.stderr, result.returncode) == ("started True\nTrue\n", "", 0)


def test_a_grader_that_cannot_start_is_an_error_and_no_time_out(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RunError, match="grader"):
        Workers().run(5, "are_equal", "x", "x")
