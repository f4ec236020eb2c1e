import asyncio
import io
import json
import tokenize
from difflib import SequenceMatcher

import pytest

from prmflow.annotators.annotator import Models
from prmflow.annotators.run import annotate_tree
from prmflow.config.data_stages import AnnotateParams, CodeParams, Mutation
from prmflow.core.problem import Problem
from prmflow.core.splitter import code_in, parse, starter, statements, whole_program
from prmflow.core.tree import Rollout, Tree
from prmflow.domains.code.mutants import mutants, mutation_labels
from prmflow.domains.code.programs import CodeDomain


def mutants_of(source, per_step=99):
    return mutants("", statements(source), per_step, "seed")


@pytest.mark.parametrize(
    "steps",
    [
        ["def f(x):\n", "\treturn [\n\t\t1,\n\n\t\t2]\n\n\n", "y = 1 + \\\n 2"],
        ["# why (\nx = 1  # )\n", 's = """a\n(\n"""\n', "t = '#(\\''\n# done\n"],
        ["x = 'never closed\n", ")\n", "  y = (1,\n2\n"],
    ],
)
def test_a_step_is_a_line_or_a_statement_that_spans_lines(steps):
    assert statements("".join(steps)) == steps


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("y = a+b", {"y = a-b", "y = a*b"}),
        ("y = (a)  % ( b )", {"y = (a)  // ( b )", "y = (a)  * ( b )"}),
        ("y = 'é+' < b", {"y = 'é+' <= b", "y = 'é+' > b"}),
        ("y = a not  in b", {"y = a in b"}),
        ("y = (a # and\n and b)", {"y = (a # and\n or b)"}),
        ("y = not a", {"y = a"}),
        ("y = -a", {"y = a"}),
        ("y <<= a", {"y >>= a"}),
        ("y = a & b", {"y = a | b", "y = a ^ b"}),
        (
            "y = [0, 2.50, True]",
            {"y = [1, 2.50, True]", "y = [0, 3.50, True]", "y = [0, 1.50, True]", "y = [0, 2.50, False]"},
        ),
        ("if(a): pass", {"if(not a): pass"}),
        ("y: A | B = f'{a + b}' 'a + b'", set()),
        ("yield-a", set()),
    ],
)
def test_one_operator_changes_and_the_formatting_stays(line, expected):
    assert set(mutants_of(line)[0]) == expected


def test_a_few_mutants_are_spread_over_a_lines_operators():
    for seed in map(str, range(10)):
        [[first, second]] = mutants("", ["y = a + b < c"], 2, seed)
        assert sorted(("+" in first, "+" in second)) == [False, True]


def test_the_questions_own_code_is_never_mutated():
    assert mutants("def f(a=1):\n", ["    return a is a\n"], 9, "") == [["    return a is not a\n"]]


def test_every_mutant_of_mbpp_differs_in_one_place_and_in_no_white_space_around_it(public_data):
    def tokens(text):
        return [each.string for each in tokenize.generate_tokens(io.StringIO(text.strip()).readline)]

    count = 0
    for line in (public_data / "mbpp/mbpp.jsonl").read_text().splitlines()[::8]:
        steps = statements(source := code_in(json.loads(line)["code"]))
        assert "".join(steps) == source.rstrip(" \t")
        for step, own in zip(steps, mutants("", steps, 2, ""), strict=True):
            for mutant in own:
                changes = SequenceMatcher(None, tokens(step), tokens(mutant), autojunk=False).get_opcodes()
                assert max(sum(c - b for tag, b, c, *_ in changes if tag != "equal"), 1) == 1, (step, mutant)
                assert [len(each) - len(each.lstrip()) for each in (step, step[::-1])] == [
                    len(each) - len(each.lstrip()) for each in (mutant, mutant[::-1])
                ]
                count += 1
    assert count > 500


def test_the_tests_sort_mutants_into_neutral_and_negative(sandbox, monkeypatch):
    monkeypatch.setattr("prmflow.domains.code.mutants.LEAST_SECONDS", 0.05)
    steps = ("def f(n):\n", "    while n > 9:\n", "        n -= 9\n", "    return n\n")
    labels = mutation_labels(Problem("Reduce.", "assert f(20) == 2"), steps, sandbox, Mutation(mutants_per_line=9))
    assert [(each.node, each.value, each.neutral) for each in labels[:4]] == [
        (steps[:n], 1, False) for n in range(1, 5)
    ]
    assert all(each.node[:-1] == steps[: len(each.node) - 1] for each in labels)
    assert {each.node[-1].strip() for each in labels if each.neutral} == {
        "while n >= 9:",
        "while n > 8:",
        "while n > 10:",
    }
    # Two of these never end.
    assert {each.node[-1].strip() for each in labels if each.value == 0} == {
        *("while n < 9:", "n += 9", "n *= 9", "n -= 8", "n -= 10")
    }


@pytest.mark.usefixtures("bubblewrap")
@pytest.mark.parametrize(("passes", "mutant"), [(True, "x - x"), (False, "2 / x")])
def test_a_program_that_passed_is_mutated_beside_its_outcome_and_else_the_reference(passes, mutant):
    problem = Problem("Double.", "assert f(3) == 6", {"solution": "def f(x):\n    return 2 * x"})
    steps = ("def f(x):\n", "    return x + x" if passes else "    return x")
    tree = Tree(problem, [Rollout((), steps, "finished", 9, "p", 0, "".join(steps), passes)])
    settings = AnnotateParams(method="outcome", mutation={"right_solutions": 1, "mutants_per_line": 9})
    labels = asyncio.run(annotate_tree(tree, Models(None, CodeDomain(CodeParams())), settings)).tree.labels
    assert {each.node: each.value for each in labels if each.source == "rollouts"}[steps] == passes
    assert f"return {mutant}" in [each.node[-1].strip() for each in labels if each.source == "mutation"]


@pytest.mark.parametrize(
    ("question", "is_starter"),
    [
        ('import math\n\ndef f(x):\n    """Doubles."""', True),
        ("class A:\n    def f(self):", True),
        ("Write this function:", False),
        ("Double x.\nSignature: f(x)", False),
        ("double", False),
    ],
)
def test_a_question_that_ends_in_a_functions_head_begins_its_solution(question, is_starter):
    assert starter(question) == (question + "\n") * is_starter
    assert parse(whole_program(question, "def f(x):\n    return x\n"))


def test_the_program_is_taken_from_a_reply_and_a_program_is_left_as_it_is():
    program = 'def f():\n    """\n```\nf()\n```\n"""\n'
    assert code_in(program) == program
    assert code_in("So:\r\n```python\r\ndef f(): pass\r\n```\r\nUse:\n```python\nf()\n```") == "def f(): pass\n"


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        ("```bash\npip install x\n```\nThen:\n```python\ndef f(): pass\n```", "def f(): pass\n"),
        ("```py\ndef f(): pass\n```\n```python\nimport pytest\ndef test_f(): f()\n```", "def f(): pass\n"),
        ("```\nimport re\n```\nand\n```python\ndef f(): pass\n```", "import re\ndef f(): pass\n"),
        ("1. Write:\n   ```python\n   def f():\n       pass\n   ```", "def f():\n    pass\n"),
        ("The body:\n```python\n    return 1\n```", "    return 1\n"),
    ],
)
def test_a_replys_blocks_are_sorted_out(reply, program):
    assert code_in(reply) == program
