"""Whole responses against a gold answer: the ways in which models put their answers."""

import json

import pytest

from prmflow.config.data_stages import CodeParams
from prmflow.core.problem import Problem
from prmflow.core.splitter import code_in
from prmflow.core.tree import Rollout
from prmflow.domains.code.programs import CodeDomain, without_demo
from prmflow.domains.domain import graded
from prmflow.domains.math import symbolic
from prmflow.domains.math.problems import MathDomain
from support import TESTS
from support.commands import in_process

CASES = TESTS / "fixtures/cases"
MATH = MathDomain()

# A response, with golds against which it is right, and golds against which it is wrong.
RESPONSES = [
    # Units
    ("The answer is 14.", ["14 (square feet)", "14(cm2)", "14 [kg]", "14 (%)"], ["15 (cats)", "14 (x)", "14 (or 15)"]),
    ("The answer is 3.", ["3 (two-liter bottles)"], ["3 (or more)"]),
    ("The answer is 5 km.", ["5 (kilometres)"], ["5 (cm)"]),
    ("The answer is 3 and 4.", ["3 (apples); 4 (pears)"], ["3 (apples)"]),
    ("\\boxed{2\\sqrt{3}}", ["2\\sqrt{3} (cm)", "2\\sqrt{3} \\text{ m}"], ["2\\sqrt{3} s", "2\\sqrt{3} h"]),
    ("\\boxed{3\\pi \\text{ m}^2}", ["3\\pi", "3\\pi \\text{ m}^2"], ["3", "\\pi"]),
    ("\\boxed{5\\sqrt{2}\\,\\mathrm{m}}", ["\\sqrt{50}", "5\\sqrt2 metres"], ["5\\sqrt{2} km", "5\\sqrt{2}\\text{ s}"]),
    ("\\boxed{3 \\times 10^{8} \\text{ m/s}}", ["3e8"], ["3e7"]),
    ("The answer is 12 N.", ["12"], ["12 \\text{ J}"]),
    ("The answer is 6400000.", ["6.4 \\times 10^6 m"], ["6.4 \\times 10^5 m"]),
    ("\\boxed{5\\sqrt{2}m}", ["m\\sqrt{50}"], ["5\\sqrt{2}"]),
    (
        "So $\\boxed{5\\,\\Omega}$.",
        ["5", "5 \\text{ ohms}", "5\\ \\Omega"],
        ["6", "5\\text{ V}", "5\\,\\text{k}\\Omega"],
    ),
    ("So $\\boxed{4.7\\ \\text{k}\\Omega}$.", ["4.7"], ["4.7\\,\\Omega"]),
    ("So $\\boxed{10\\,\\mu\\text{F}}$.", ["10"], ["10 \\text{ F}", "10\\,\\mathrm{nF}"]),
    ("So $\\boxed{3\\,\\mu m}$.", ["3"], ["3 m"]),
    ("So $\\boxed{\\frac{10}{3}\\Omega}$.", ["10/3"], ["10"]),
    ("So $\\boxed{25^\\circ\\text{C}}$.", ["25"], ["25^\\circ\\text{F}"]),
    ("So $\\boxed{101\\,\\text{kPa}}$.", ["101"], ["101\\,\\text{Pa}"]),
    ("So $\\boxed{5\\,\\text{kHz}}$.", ["5"], ["5 Hz"]),
    ("So $\\boxed{20\\,\\mathrm{mA}}$.", ["20"], ["20\\,\\mathrm{A}"]),
    ("So $\\boxed{60\\,\\frac{\\text{km}}{\\text{h}}}$.", ["60"], []),
    ("So $\\boxed{4.2\\,\\text{J/(kg}\\cdot\\text{K)}}$.", ["4.2"], []),
    ("So $\\boxed{1.7 \\times 10^{-8}\\,\\Omega\\cdot\\text{m}}$.", ["1.7e-8"], ["1.7"]),
    ("So $\\boxed{3\\,\\Omega, 6\\,\\Omega}$.", ["3, 6"], ["6"]),
    ("So $\\boxed{5\\omega}$.", [], ["5"]),
    ("So $\\boxed{5\\mu m g}$.", [], ["5"]),
    ("So $\\boxed{x\\Omega}$.", ["\\Omega x"], ["x"]),
    ("So $\\boxed{\\frac{1}{2}\\mathrm{m}v^2}$.", ["\\frac{mv^2}{2}"], ["1/2"]),
    ("So $\\boxed{5\\text{ pm}}$.", [], ["5 am"]),
    # Quantifiers and names
    ("\\boxed{f(x) = x^2 \\quad \\forall x \\in \\mathbb{R}}", ["f(x) = x^2", "x^2"], ["f(x) = x"]),
    ("\\boxed{f(x) = 2x \\text{ for all } x > 0}", ["f(x) = 2x"], ["f(x) = 2x \\text{ for all } x > 1"]),
    ("\\boxed{f(n) = n + 1}", ["f(n) = n + 1 \\text{ for all positive integers } n"], []),
    (
        "The answer is $2k\\pi$, where $k$ is an integer.",
        ["2\\pi k", "2k\\pi, k \\in Z"],
        ["k\\pi", "2k\\pi, k \\in N"],
    ),
    ("\\boxed{x = n\\pi \\ (n \\in \\mathbb{Z})}", ["n\\pi"], ["2n\\pi"]),
    ("\\boxed{a = 2, b \\in \\mathbb{R}}", [], ["a = 2", "2"]),
    ("\\boxed{E[X] = 3.5}", ["\\frac{7}{2}"], ["3"]),
    ("\\boxed{P(5, 2) = 20}", ["20"], ["5"]),
    ("\\boxed{E(12, 5) = 58}", ["E(12,5) = 58.0"], ["E(5, 12) = 58", "57"]),
    ("\\boxed{x(x - 1) = 0}", [], ["0"]),
    ("\\boxed{\\pi + 2\\pi n,\\ n \\in \\mathbb Z}", ["(2n + 1)\\pi"], ["\\pi"]),
    (
        "So $\\boxed{\\forall x \\in \\mathbb{R}: f(x) = x^2}$.",
        ["f(x) = x^2", "x^2", "f(x)=x^2 \\text{ for all } x \\in \\mathbb{R}"],
        ["f(x) = x", "f(x)=x^2, x \\in \\mathbb{Z}"],
    ),
    ("So $\\boxed{\\forall x > 0, \\quad f(x) = 1/x}$.", ["f(x) = \\frac1x"], ["f(x) = 1/x \\text{ for all } x > 1"]),
    ("So $\\boxed{(\\forall n \\in \\mathbb{Z}^+)\\; a_n = 2^n}$.", ["a_n = 2^n", "2^n"], ["a_n = 2n"]),
    ("So $\\boxed{\\text{For all } x, y \\in \\mathbb{R},\\ f(x, y) = x + y}$.", ["x + y", "f(x,y)=x+y"], ["x - y"]),
    ("The answer is for every positive integer $n$, $f(n) = n - 1$.", ["f(n) = n-1"], ["f(n) = n"]),
    ("So $\\boxed{\\forall x \\in [0, 1],\\ f(x) = x}$.", ["f(x) = x"], ["f(x) = x, \\forall x \\in [0, 2]"]),
    (
        "So $\\boxed{f(x) = x\\ \\forall x \\in \\mathbb{R} \\setminus \\{0\\}}$.",
        ["f(x) = x"],
        ["f(x) = x, x \\in \\mathbb{R}"],
    ),
    ("So $\\boxed{\\exists k \\in \\mathbb{Z}: x = k\\pi}$.", ["x = k\\pi"], ["2k\\pi"]),
    ("So $\\boxed{\\exists x, f(x) = x}$.", [], ["\\forall x, f(x) = x", "f(x) = x"]),
    ("So $\\boxed{f(x) = x \\text{ for some } x}$.", [], ["f(x) = x \\text{ for all } x"]),
    ("So $\\boxed{\\text{For } n = 3,\\ g(n) = 2n}$.", [], ["g(n) = 2n"]),
    ("So $\\boxed{\\text{for all even } n,\\ g(n) = 2n}$.", [], ["g(n) = 2n"]),
    ("So $\\boxed{\\forall n \\in \\mathbb{N},\\ g(n) = 2n \\text{ or } g(n) = 0}$.", [], ["g(n) = 2n"]),
    ("So $\\boxed{\\text{for } x > 0, f(x) = x; \\text{for } x < 0, f(x) = 0}$.", [], ["f(x) = x", "f(x)=0", "0"]),
    # Roots and bases
    ("\\boxed{x = 31_5}", ["31_5"], ["31_7"]),
    ("\\boxed{\\sqrt{a}\\sqrt{b}}", ["\\sqrt{ab}"], ["\\sqrt{a + b}"]),
    ("\\boxed{\\frac{1}{\\sqrt{1 - x^2}}}", ["\\sqrt{\\frac{1}{1 - x^2}}"], ["\\sqrt{1 - x^2}"]),
    ("\\boxed{\\sqrt{x}}", ["x^{1/2}"], ["\\sqrt{|x|}", "-\\sqrt{x}"]),
    ("\\boxed{\\sqrt[3]{-\\frac{1}{8}}}", ["-0.5"], ["0.5"]),
    ("\\boxed{(-8)^{2/3}}", ["4"], ["-4"]),
    ("\\boxed{1 + \\sqrt[3]{-x}}", ["1 - \\sqrt[3]{x}"], ["1 + \\sqrt[3]{x}"]),
    ("\\boxed{\\sqrt[3]{-8}, 1}", ["-2, 1"], ["2, 1"]),
    ("\\boxed{\\sqrt{-4}}", ["2i"], ["-2"]),
    ("The answer is 2∛5.", ["\\sqrt[3]{40}", "2\\sqrt[3]5"], ["2\\sqrt{5}"]),
    ("\\boxed{\\sqrt[4] x}", ["x^{1/4}"], ["\\sqrt{x}"]),
    ("\\boxed{1A_{16}}", ["1A_16", "1A"], ["1A_{12}", "1B_{16}"]),
    ("The answer is 101 (base 2).", ["101_2", "101_{\\text{two}}", "101"], ["101_3", "5"]),
    # Numbers in words
    ("The answer is three-fourths.", ["3/4", "0.75"], ["3"]),
    ("The answer is two thirds of the cake.", ["\\frac{2}{3}"], ["2"]),
    ("The answer is two and a half hours.", ["2.5"], ["2"]),
    ("The answer is one half.", ["0.5"], ["1"]),
    ("The answer is three quarters.", ["3", "0.75"], ["4"]),
    ("The answer is three-quarters.", ["0.75"], ["3"]),
    ("The answer is three fifth graders.", ["3"], ["0.6"]),
    ("The answer is one hundred and five.", ["105"], ["100", "5", "100, 5", "1"]),
    ("The answer is two thousand three hundred and forty-one.", ["2341"], ["2000"]),
    ("The answer is a hundred and twenty apples.", ["120"], ["20"]),
    ("The answer is One Million, Two Hundred Thousand.", ["1200000"], ["1000000"]),
    ("The answer is negative three hundred ten.", ["-310"], ["310"]),
    ("The answer is three point one four.", ["3.14"], ["3"]),
    ("The answer is one hundred and two hundred.", ["100, 200"], ["102", "10200", "300"]),
    ("The answer is one hundred and a half.", ["100.5"], ["100"]),
    ("The answer is one hundred and five thousand.", ["105000"], ["5100"]),
    ("The answer is one hundred and five or six.", [], ["105"]),
    ("The answer is one hundred and first.", [], ["100"]),
    ("The answer is nineteen eighty-four.", [], ["19", "103"]),
    ("Answer: She has forty-two marbles.", ["42"], ["40", "2"]),
    ("Answer: The second one.", [], ["1"]),
    # Markers
    ('{"answer": 42}', ["42"], ["4"]),
    ('```json\n{\n  "final_answer": "\\\\frac{1}{2}",\n  "confidence": 0.9\n}\n```', ["0.5"], ["0.9"]),
    ("{'Answer': '1,250', 'unit': 'm'}", ["1250"], ["1"]),
    ('{"answer": 42, "note": "The answer is even."}', ["42"], ["even"]),
    ('{"answer": [2, 3]}', ["3, 2"], ["2"]),
    ('{"answer": null, "confidence": 0}', [], ["0", "null"]),
    ("#### 🎯 **Final Answer**\n> **7**", ["7"], []),
    ("**5. Final Answer** ✅\n\n7", ["7"], ["5"]),
    ("**Step 5 \N{EN DASH} Final Answer**\n9", ["9"], ["5"]),
    ("### Step 3: Check the answer\n7 is odd, so", [], ["7", "3"]),
    ("The answer is 12, which is option D.", ["D", "12"], ["C", "13"]),
    ("So $\\boxed{2\\sqrt{3}}$, which corresponds to choice **(B)**.", ["B", "\\sqrt{12}"], ["A"]),
    ("The answer is 12 (D).", ["D", "12"], ["A"]),
    ("The answer is 12. Option D is wrong.", ["12"], ["D"]),
    # What follows the answer
    ("So \\boxed{4}.\n\n**Question:** And 3 + 3?\nIt is \\boxed{6}.", ["4"], ["6"]),
    ("Problem: 2 + 2?\nThe answer is 4.\nProblem: 3 + 3?\nThe answer is 6.", ["4"], ["6"]),
    ("Q: How many boys?\nA: 4\nQ: How many in all?\nA: 6", ["6"], ["4"]),
    # Sentences, and several boxes
    ("Answer: The value of $x$ for which $x^2 = 9$ and $x > 0$ is $3$.", ["3"], ["9", "0"]),
    ("Answer: The chance that the sum is 7, given that one die is 3, is 1/6.", ["1/6"], ["7", "3"]),
    ("Answer: After 3 days, Tom has 42 apples.", ["42"], ["3"]),
    ("Answer: The long side is 12 and the short side is 5.", ["12, 5"], ["5", "12"]),
    ("Answer: The minimum is 3 when x is 2.", [], ["2"]),
    ("Answer: I am not sure that the 2nd term is 5.", [], ["5"]),
    ("Answer: After 5 weeks, Tom saves $120.", ["120"], ["5"]),
    ("Answer: The hens lay 72 eggs in 6 days.", ["72"], ["6"]),
    ("Answer: The 4 friends each pay $7.50.", ["7.5"], ["4"]),
    ("Answer: It takes 3 hours to paint 2 rooms.", ["3"], ["2"]),
    ("Answer: If he buys 3 pens, he pays 9 dollars.", ["9"], ["3"]),
    ("Answer: 72 eggs are laid in 6 days.", ["72"], ["6"]),
    ("Answer: Out of 30 pupils, 18 walk to school.", ["18"], ["30"]),
    ("Answer: In 6 days, the hens will lay a total of 72 eggs.", ["72"], ["6"]),
    ("Answer: The 3 painters finish in 8 hours.", ["8"], ["3"]),
    ("Answer: In 6 days the hens do not lay 72 eggs.", [], ["72", "6"]),
    ("Answer: In 6 days the hens lay 72 or 73 eggs.", [], ["72", "73"]),
    ("Answer: In 6 days the hens lay at least 72 eggs.", [], ["72"]),
    ("Answer: In 6 days the hens lay 72 eggs and 5 chicks hatch.", [], ["72", "5"]),
    ("Answer: She walks for 2 hours, 30 minutes.", [], ["30"]),
    ("Answer: She gets 3 out of 4.", [], ["3", "4"]),
    ("Answer: The chance is 1 in 6.", [], ["1", "6"]),
    ("Answer: It is 20% of 50.", [], ["20", "50"]),
    ("Answer: Tom sold 5 cars and Ann sold 7 cars.", [], ["5", "7"]),
    ("Answer: He buys 3 shirts for $45.", [], ["3"]),
    ("Answer: It is x-2 for 3 people.", [], ["-2", "2"]),
    ("Answer: Dividing 12 among 5 people is impossible.", [], ["12"]),
    ("Answer: She has negative 5 points.", ["-5"], ["5"]),
    ("Ann has \\boxed{3} cats, whereas Bo has \\boxed{4}.", ["3, 4"], ["4"]),
    ("One side is \\boxed{3}, and so the area is \\boxed{9}.", ["9"], ["3, 9"]),
    ("So a is \\boxed{1}, b is \\boxed{2}, and c is \\boxed{3}.", ["1, 2, 3"], ["2, 3"]),
    ("One root is $\\boxed{2}$. The other is $\\boxed{7}$.", ["2, 7"], ["7"]),
    ("One root is $\\boxed{2}$, but the other is $\\boxed{7}$.", ["2, 7"], ["7"]),
    ("The roots are $\\boxed{2}$ as well as $\\boxed{7}$.", ["2, 7"], ["7"]),
    ("One root is $\\boxed{2}$, with the other being $\\boxed{7}$.", ["2, 7"], ["7"]),
    ("One root is\n\\[\\boxed{2}\\]\nand the other one is\n\\[\\boxed{7}\\]", ["2, 7"], ["7"]),
    ("I got $\\boxed{2}$. On the other hand it is $\\boxed{7}$.", ["7"], ["2, 7"]),
    ("I got $\\boxed{2}$, but the other way gives $\\boxed{7}$.", ["7"], ["2, 7"]),
    ("I get $\\boxed{2}$. Another attempt is $\\boxed{7}$.", ["7"], ["2, 7"]),
    ("That is \\boxed{120} minutes, or \\boxed{2} hours.", ["2"], []),
]


@pytest.mark.parametrize(("response", "right", "wrong"), RESPONSES)
def test_a_response_is_right_against_these_golds_only(response, right, wrong):
    answer = MATH.extract(response)
    verdicts = {gold: answer is not None and MATH.grade(gold, answer) for gold in (*right, *wrong)}
    assert verdicts == dict.fromkeys(right, True) | dict.fromkeys(wrong, False)


@pytest.mark.parametrize("name", ["grading", "grading-more", "code"])
def test_the_command_gets_the_hard_cases_right(name, monkeypatch, request):
    monkeypatch.setattr(symbolic, "TIMEOUT_SECONDS", 2)
    if name == "code":
        request.getfixturevalue("bubblewrap")
    file, options = CASES / f"{name}.jsonl", ["--domain", "code"] * (name == "code")
    verdicts = [json.loads(line)["correct"] for line in in_process("grade", file, *options, cwd=".").splitlines()]
    assert verdicts == [json.loads(line)["correct"] for line in file.read_text("utf-8").splitlines()]


def test_answers_that_differ_in_a_remark_vote_together():
    pairs = [
        ("5\\sqrt{2} \\text{ m}", "\\sqrt{50}"),
        ("2x (option D)", "x + x"),
        ("E(1, 2) = 5", "5"),
        ("31_7", "31_5"),
    ]
    assert [MATH.same(*pair) for pair in pairs] == [True, True, True, False]


def test_the_named_option_counts_where_the_value_is_none_of_the_choices():
    problem = Problem("Which?", "B", {"choices": ["a third", "0.67"]})
    rollout = Rollout((), ("The answer is 2/3, which is option B.",), "finished", 1, "", 0)
    assert graded(problem, rollout, MATH).answer == "B"


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("def f(): return 1\n```\nUse it so:\n```python\nprint(f())\n```", "def f(): return 1\n"),
        ("    return 1```", "    return 1"),
        ("Solution\n```\ndef f(): return 1\n```", "def f(): return 1\n"),
        ("<think>\n```python\ndef f(): pass\n```\n</think>\n```python\ndef g(): pass\n```", "def g(): pass\n"),
        ("Try\n```python\ndef f(): pass\n```\n</think>\nI give up.", "\nI give up."),
        ("```python\ndef f(): return '<think>'\n```", "def f(): return '<think>'\n"),
    ],
)
def test_the_program_in_a_reply(reply, code):
    assert code_in(reply) == code


@pytest.mark.parametrize(
    ("rest", "passes"),
    [
        ("f = f(2)", True),
        ("while True:\n    x = int(input())\n    print(f(x))", True),
        ("import sys\nsys.exit(f(0))", True),
        (">>> f(2)\n4", True),
        ("def f(x): return TABLE[x]\ndef g(x): return 2 * x\nTABLE = {}\nTABLE[2] = g(2)\nassert f(2) == 5", True),
        ("def f(x): return T[x]\ndef fill(): T.update({2: 4})\nT = {}\nfill()", True),
        ("def f(x): return x\nprint(f(input()))", False),
        ("def spoil(g): return abs\nf = spoil(f)", False),
        ("import sys\nsys.exit(0)", False),
    ],
)
def test_a_demonstration_neither_fails_a_program_nor_saves_it(sandbox, rest, passes):
    assert CodeDomain(CodeParams()).grade("assert f(2) == 4", f"def f(x): return 2 * x\n{rest}\n") is passes


def test_a_program_with_no_demonstration_is_run_once():
    assert without_demo("import math\nTAU = 2 * math.pi\ndef f(): return TAU\n", "assert f()") is None
