import json
import re

import pytest

from prmflow import InputError
from prmflow.cli.data import convert
from prmflow.core.labels import solutions_of
from prmflow.core.problem import Problem
from prmflow.core.tree import TEACHER_OUTCOME, Label, Tree, tree_writer
from prmflow.data.formats import detect, read_records
from prmflow.data.rows import Leftovers, Row
from prmflow.data.sources import read_file
from prmflow.data.step_labels import SHEPHERD_TAG
from prmflow.data.writers import WRITERS
from support.simulated import rollout


def read(*records):
    rows, leftovers = [Row(fields, f"row {n}") for n, fields in enumerate(records)], Leftovers()
    trees = [tree for tree, _ in read_records(*detect(rows), leftovers)]
    return trees, [row["reason"] for row in leftovers.rows]


def values(tree):
    return {" ".join(label.node): "neutral" if label.neutral else label.value for label in tree.labels}


def step(*rated, chosen=None, human=None, flagged=False):
    completions = [{"text": text, "rating": rating, "flagged": flagged} for text, rating in rated]
    written = human and {"text": human, "rating": None, "source": "human"}
    return {"completions": completions or None, "human_completion": written, "chosen_completion": chosen}


def task(*steps, reason="solution", written=None, **flags):
    question = {"problem": "Q", "ground_truth_answer": "1", "pre_generated_steps": written}
    return {"question": question, "label": {"steps": steps, "finish_reason": reason}, **flags}


def test_prm800k_phase_1_has_siblings_human_steps_and_gaps():
    steps = [
        step(("bad", -1), ("a", 1), ("unrated", None), chosen=1),
        step(("idle", 0), human="b"),
        step(human="c"),
        step(("unsure", 1), chosen=0, flagged=True),
        step(("d\n\n# Answer\n\n1", 1), chosen=0),
    ]
    [tree], _ = read(task(*steps))
    last = "a b c unsure d\n\n# Answer\n\n1"
    assert values(tree) == {"bad": 0, "a": 1, "a idle": "neutral", "a b": 1, "a b c": 1, last: 1}
    assert [each.verdicts("negative") for each in solutions_of(tree)] == [[False], [True, False], [True] * 5]


def test_prm800k_phase_2_keeps_the_error_at_which_nothing_was_chosen():
    steps = [step(("a", 1), chosen=0), step(("other", 1), ("b", -1))]
    [tree], _ = read(task(*steps, reason="found_error", written=["a", "b", "c"]))
    assert values(tree) == {"a": 1, "a other": 1, "a b": 0}
    assert [(each.steps, each.first_error()) for each in solutions_of(tree)] == [
        (("a", "other"), -1),
        (("a", "b", "c"), 1),
    ]


def test_prm800k_rows_that_the_paper_drops_and_broken_ones_are_counted():
    good = step(("a", 1), chosen=0)
    flags = [{"reason": "give_up"}, {"reason": "bad_problem"}, {"is_quality_control_question": True}]
    rows = [task(good, **each) for each in [*flags, {"is_initial_screening_question": True}]]
    trees, reasons = read(*rows, task(step(("a", 1), chosen=5)), task(step(("a", 7))), task(good))
    assert (len(trees), len(reasons)) == (1, 6)
    assert "label.steps.0.completions.0.rating" in reasons[-1]


def test_the_flattened_copy_becomes_one_tree_and_keeps_its_secrets():
    def row(before, text, rating, **fields):
        return {"instruction": "Q", "responses": before, "next_response": text, "rating": rating, **fields}

    [tree], reasons = read(
        row([], "a", None, is_human_response=True),
        row(["a"], "wrong", -1.0, answer="2", error_reason="LEAK"),
        row(["a"], "wrong", -1.0, answer="2"),
        row(["a"], "unrated", None),
        row(["a"], "right", 1.0, answer="1", is_solution=True),
    )
    stated = {"a wrong\n\n# Answer\n\n2": 0, "a right\n\n# Answer\n\n1": 1}
    assert (values(tree), len(tree.labels)) == ({"a": 1} | stated, 3)
    assert ["rating" in reason for reason in reasons] == [True]
    assert tree.problem.answer == "1"
    assert "LEAK" not in json.dumps(tree.to_record())


@pytest.mark.parametrize(
    ("text", "label", "question", "expected"),
    [
        ("Q Step 1: 1 + 2 @\nStep 2: - 3 @", "Q Step 1: 1 + 2 -\nStep 2: - 3 +", "Q", [("1 + 2", 0), ("- 3", 1)]),
        ("Q @ more Step 1: a @", "Q + more Step 1: a -", f"Q {SHEPHERD_TAG} more", [("a", 0)]),
        ("Q Step 1: a @ b @", "Q Step 1: a @ b +", "Q", [(f"a {SHEPHERD_TAG} b", 1)]),
        ("Q Step 1: a\nStep 2: b @\nStep 3: c", "Q Step 1: a\nStep 2: b -\nStep 3: c", "Q", [("a\nStep 2: b", 0)]),
        ("Q Step 1: So. Step 1: a @", "Q Step 1: So. Step 1: a +", "Q", [("So. Step 1: a", 1)]),
    ],
    ids=["signs in the math", "a tag in the question", "a tag in a step", "missing tags", "Step 1 twice"],
)
def test_math_shepherd(text, label, question, expected):
    [tree], _ = read({"input": text.replace("@", SHEPHERD_TAG), "label": label.replace("@", SHEPHERD_TAG)})
    assert (tree.problem.question, [(each.node[-1], each.value) for each in tree.labels]) == (question, expected)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"input": f"Q Step 1: a {SHEPHERD_TAG}", "label": "Q Step 1: b +"}, "label.*input"),
        ({"prompt": "Q", "completions": ["a", "b"], "labels": [True]}, "1 .* 2 "),
        ({"prompt": "Q", "completions": ["a"], "labels": [-1]}, r"label.* 0\b"),
        ({"problem": "Q", "steps": ["a"], "label": 1}, "label 1"),
        ({"problem": "Q", "steps": [], "label": -1}, "step"),
    ],
)
def test_a_row_that_contradicts_itself_is_left_out_with_the_reason(record, reason):
    trees, [found] = read(record)
    assert (trees, bool(re.search(reason, found))) == ([], True)


def test_trls_soft_labels_stay_soft():
    assert values(read({"prompt": "Q", "completions": ["a", "b"], "labels": [0.9, False]})[0][0]) == {
        "a": 0.9,
        "a b": 0,
    }


def test_openrs_two_forms_give_one_tree():
    children = [
        {"text": "x = 1", "mc_value": 0.25, "children": [{"text": "so", "mc_value": 0}]},
        {"text": "x = 12", "mc_value": 1},
    ]
    prefixes = {"Q": 0.5, "Q\n\nx = 1\n\nso": 0, "Q\n\nx = 1": 0.25, "Q\n\nx = 12": 1}
    forms = [
        {"text": "Q", "mc_value": 0.5, "children": children},
        [{"solution_prefix": k, "mc_value": v} for k, v in prefixes.items()],
    ]
    trees, _ = read(*({"question": "Q", "final_answer": "1", "reasoning_steps": form} for form in forms))
    assert list(map(values, trees)) == [{"x = 1": 0.25, "x = 1 so": 0, "x = 12": 1}] * 2


def own_columns(path):
    """The rows, with only what their format defines."""
    added = ("step_ids", "values", "visits", "sources")
    return [{name: cell for name, cell in row.fields.items() if name not in added} for row in read_file(path)]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize("to", WRITERS)
def test_own_labels_survive_each_format(tmp_path, to, suffix):
    tree = Tree(Problem("Q - 1?", "1"), [rollout("", ["a +\n", "b\n"], True), rollout("", ["a +\n", "c\n\nd"], False)])
    tree.labels = tree.rollout_labels()
    with tree_writer(tmp_path / "labels.jsonl") as write:
        write(tree)
    convert(tmp_path / "labels.jsonl", tmp_path / f"out{suffix}", to, "positive")
    convert(tmp_path / f"out{suffix}", tmp_path / "back.jsonl", "trl", "positive")
    assert own_columns(tmp_path / "back.jsonl") == [
        {"prompt": "Q - 1?", "completions": ["a +", "b"], "labels": [True, True]},
        {"prompt": "Q - 1?", "completions": ["a +", "c\n\nd"], "labels": [True, False]},
    ]


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        ('{"question": "Q", "answer": 1, "label": 2}', "out.jsonl", "line 1: .*'question', 'answer', 'label'"),
        ("", "out.jsonl", r"in\.jsonl .*rows"),
        ('{"prompt": "Q", "completions": ["a"], "labels": []}', "out.jsonl", r"in\.jsonl .*TRL"),
        ('{"prompt": "Q", "completions": ["a"], "labels": [1]}', "in.jsonl", r"in\.jsonl"),
        ('{"prompt": "Q", "completions": ["a"], "labels": [1]}', "out.csv", r"out\.csv.*\.parquet"),
    ],
)
def test_a_conversion_that_cannot_be_done_writes_nothing(tmp_path, content, target, message):
    (tmp_path / "in.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        convert(tmp_path / "in.jsonl", tmp_path / target, "trl", "positive")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("in.jsonl", content)]


@pytest.mark.parametrize(
    ("name", "to"),
    [("processbench/gsm8k.json", "processbench"), ("math_shepherd/samples_math-shepherd.jsonl", "math-shepherd")],
)
def test_public_files_come_back_as_they_were(public_data, tmp_path, name, to):
    convert(public_data / name, tmp_path / "out.jsonl", to, "positive")
    assert own_columns(tmp_path / "out.jsonl") == own_columns(public_data / name)


def test_a_verdict_on_a_whole_solution_blames_no_step(tmp_path):
    tree = Tree(Problem("Why?", ""), labels=[Label(("One.", "Two."), 0.0, 0, TEACHER_OUTCOME)])
    with tree_writer(tmp_path / "labels.jsonl") as write:
        write(tree)
    assert solutions_of(tree) == []
    with pytest.raises(InputError, match="verdicts"):
        convert(tmp_path / "labels.jsonl", tmp_path / "out.jsonl", "trl", "positive")


def test_free_steps_survive_math_shepherds_layout(public_data, tmp_path):
    convert(public_data / "processbench/math.json", tmp_path / "direct.jsonl", "trl", "positive")
    convert(public_data / "processbench/math.json", tmp_path / "between.jsonl", "math-shepherd", "positive")
    convert(tmp_path / "between.jsonl", tmp_path / "back.jsonl", "trl", "positive")
    assert own_columns(tmp_path / "back.jsonl") == own_columns(tmp_path / "direct.jsonl")


@pytest.mark.parametrize(
    ("name", "records", "labels", "left_out"),
    [
        ("prm800k/phase1_test.jsonl", 90, 4068, 16),
        ("prm800k/prm800k-phase2-train-example.jsonl", 9, 105, 0),
        ("prm800k_denorm/phase1_train_plus.stepwise-critic.parquet", 892, 45213, 822),
        ("omegaprm/samples_math-aps.jsonl", 3, 136, 0),
        ("omegaprm/samples_math-aps-tree.jsonl", 3, 171, 0),
    ],
)
def test_public_label_sets(public_data, name, records, labels, left_out):
    trees, reasons = read(*(row.fields for row in read_file(public_data / name)))
    assert (len(trees), sum(len(tree.labels) for tree in trees), len(reasons)) == (records, labels, left_out)
