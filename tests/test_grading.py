import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from prmflow.domains import symbolic
from prmflow.domains.math import MathDomain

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
    ],
)
def test_extraction(text, answer):
    assert MATH.extract(text) == answer


@pytest.mark.parametrize(
    ("gold", "answer", "expected"),
    [
        ("3400", "$3,400.00", True),
        ("6.0", "6 boxes", True),
        ("6", "6 million", False),
        ("2", "21", False),
        ("7", "3 + 4 = 7", True),
        ("0.25", "\\tfrac{1}{4}", True),
        ("2.5", "2 1/2", True),
        ("21/2", "2 1/2", False),
        ("0.1428571429", "1/7", True),
        ("0.14", "1/7", False),
        ("0.30000000000000004", "0.3", True),
        ("0.00000004", "0.00000005", False),
        ("5", "5/0", False),
        ("3\\sqrt{2}", "\\sqrt{18}", True),
        ("2^{-70}", "2^{-71}", False),
        ("(4,5)", "(5,4)", False),
        ("\\text{odd}", "Odd", True),
    ],
)
def test_equivalence_from_any_thread(gold, answer, expected):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(MATH.grade, gold, answer).result() is expected


def test_a_time_out_is_not_a_wrong_answer_and_the_grader_goes_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "TIMEOUT_SECONDS", 0.5)
        assert MATH.grade("2", "8^{8^{8^{8}}}") is None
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
