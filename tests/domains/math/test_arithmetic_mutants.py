import asyncio
import json
import re

import pytest

from prmflow.annotators.annotator import Annotation, Models
from prmflow.annotators.mutation import mutation
from prmflow.annotators.run import annotate_tree
from prmflow.config.data_stages import AnnotateParams
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Rollout, Tree
from prmflow.data.builtin import builtin_problems
from prmflow.domains.math.mistakes import arithmetic_mutants
from prmflow.domains.math.problems import MathDomain


def mutants_of(line, question="", answer=""):
    return set(arithmetic_mutants(question, [line], answer, 999)[0])


def labels_of(problem, **settings):
    params = AnnotateParams(method="mutation", mutation=settings)
    annotation = Annotation(Tree(problem), Models(None, MathDomain()), params)
    return asyncio.run(mutation(annotation, params)), annotation.counts


def test_a_mutant_has_a_wrong_result_or_rightly_works_out_the_wrong_thing():
    results = {f"6 - 2 = {wrong}" for wrong in (2, 3, 5, 6, 8, 14)}
    operations = {"6 + 2 = 8", "6 * 2 = 12", "6 / 2 = 3"}
    assert mutants_of("6 - 2 = 4", "Of 5") == results | operations | {"5 - 2 = 3", "6 - 5 = 1"}


def test_a_change_that_comes_to_the_same_result_is_no_mutant():
    assert not [line for line in mutants_of("2 + 2 = 4", "2 and 2") if line.endswith("= 4")]


@pytest.mark.parametrize(
    ("line", "mutant"),
    [
        ("It costs 4 bags x $3.50 = $14.00 in all.", "It costs 4 bags + $3.50 = $7.50 in all."),
        ("1,200 + 300 = 1,500, so far", "1,200 * 300 = 360,000, so far"),
        ("2+3*4=14", "2*3*4=24"),
        (r"$8 \div 2 = 4$", "$8 + 2 = 10$"),
        ("9 \N{EN DASH} 3 = 6", "9 / 3 = 3"),
        (".5 * .4 = .20", ".5 + .4 = .90"),
        ("2 + 3 = 5, and 5 * 4 = 20", "2 + 3 = 5, and 5 - 4 = 1"),
        ("0 * 5 = 0", "0 + 5 = 5"),
    ],
)
def test_a_mutant_keeps_the_wording_and_the_form_of_the_numbers(line, mutant):
    assert mutant in mutants_of(line, "0")


@pytest.mark.parametrize(
    "line",
    ["She has 12 left.", "20% * 5 = 1", "2 + 2 = 5", "1 / 0 = 0", "2x + 3 = 7", "1+" * 9999, "9" * 9999],
    ids=lambda line: line[:20],
)
def test_a_line_with_no_true_equation_has_no_mutants(line):
    assert mutants_of(line) == set()


def test_only_the_last_line_gets_a_wrong_answer():
    steps = ["500 + 500 = 1,000\n", "She has 1,000.\n", "So the 2 of them have 1,000.\n"]
    _, early, last = arithmetic_mutants("Of 30", steps, "1000", 999)
    wrong = {f"{number:,}" for number in (30, 500, 990, 996, 998, 999, 1001, 1002, 1004, 1010)}
    assert (early, set(last)) == ([], {f"So the 2 of them have {number}.\n" for number in wrong})


def test_three_mutants_of_a_step_are_one_of_each_kind_and_the_same_each_time():
    for problem in builtin_problems(50):
        steps = problem.extra["steps"]
        found = arithmetic_mutants(problem.question, steps, problem.answer, 3)
        assert found == arithmetic_mutants(problem.question, steps, problem.answer, 3)
        for step, own in zip(steps[:-1], found, strict=False):
            right, *wrong = (re.search(r"(\d+) (.) (\d+) = (\d+)", line).groups() for line in (step, *own))
            changes = [next(place for place in range(4) if each[place] != right[place]) for each in wrong]
            assert sorted(place or 2 for place in changes) == [1, 2, 3]
            for (a, sign, b, result), change in zip(wrong, changes, strict=True):
                assert (eval(f"{a} {sign} {b}") == int(result), result == right[3]) == (change != 3, False)


def test_mutants_are_wrong_siblings_of_the_references_lines_with_no_calculator_note():
    problem = Problem("Halve 48.", "24", {"solution": "Share them.\nHalf is 48/2 = <<48/2=24>>24.\n#### 24"})
    labels, counts = labels_of(problem)
    steps = ("Share them.\n", "Half is 48/2 = 24.\n", "#### 24\n")
    assert [label.node for label in labels if label.value] == [steps[:1], steps[:2], steps]
    assert [label.node[:-1] for label in labels if not label.value] == [steps[:1]] * 2 + [steps[:2]] * 2
    assert counts == {"positive": 3, "negative": 4}


def test_a_reference_with_no_equation_gives_no_labels_and_is_counted():
    problem = Problem("How many of 9?", "4", {"solution": "By symmetry.\nThe answer is 4."})
    assert labels_of(problem) == ([], {"references_without_mutants": 1})


def test_most_lines_of_gsm8k_get_a_mutant(public_data):
    lines = changed = 0
    for row in map(json.loads, (public_data / "gsm8k" / "train.jsonl").read_text().splitlines()[:300]):
        labels, counts = labels_of(Problem(row["question"], row["answer"].split()[-1], {"solution": row["answer"]}))
        assert len({label.node for label in labels}) == len(labels)
        lines += counts["positive"]
        changed += len({label.node[:-1] for label in labels if not label.value})
    assert changed / lines > 0.8


@pytest.mark.parametrize(("right_solutions", "mutated"), [(0, set()), (1, {"So"}), (2, {"So", "It"})])
def test_right_samples_and_then_the_worked_solution_are_mutated_beside_another_method(right_solutions, mutated):
    problem = Problem("What is 2 and 3?", "5", {"solution": "It is 2 + 3 = 5."})
    samples = [
        Rollout(ROOT, (text,), "finished", 9, "p", 0, "5", "5" in text) for text in ("No 2 * 3 = 6.", "So 3 + 2 = 5.")
    ]
    settings = AnnotateParams(method="outcome", mutation={"right_solutions": right_solutions})
    labels = asyncio.run(annotate_tree(Tree(problem, samples), Models(None, MathDomain()), settings)).tree.labels
    assert {each.node[0][:2] for each in labels if each.source == "mutation" and not each.value} == mutated
    assert len({each.node for each in labels}) == len(labels)
