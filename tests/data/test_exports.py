"""What `prmflow data convert` says about each label, and how logs and reviews come out."""

import json

import pytest

from prmflow.cli.data import convert
from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.labels import training_trees
from prmflow.core.problem import Problem
from prmflow.core.steps import MARK
from prmflow.core.tree import Tree, step_id, tree_writer
from prmflow.data.collection import read_sources
from prmflow.data.sources import read_file
from prmflow.data.writers import WRITERS
from prmflow.domains.math.problems import MathDomain
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.folder import Workspace
from support.logs import chat, write_rows
from support.simulated import rollout
from support.small import configure

PARTIAL = {"messages": chat(), "labels": [None, False, None], "passed": False}


def written(path, *trees):
    with tree_writer(path) as write:
        for tree in trees:
            write(tree)
    return path


def exported(source, to="trl", suffix=".jsonl"):
    convert(source, target := source.with_name(f"out{suffix}"), to, "positive")
    return [row.fields for row in read_file(target)]


def read(path):
    return read_sources([read_file(path)], PrepareParams(), MathDomain(), path)


@pytest.fixture
def sampled():
    tree = Tree(Problem("Why?", "1"), [rollout("", ["a\n", "b\n"], True), rollout("", ["a\n", "c\n"], False)])
    tree.labels = tree.rollout_labels()
    return tree


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize("to", WRITERS)
def test_each_label_has_its_id_value_visits_and_source(tmp_path, sampled, to, suffix):
    rows = exported(written(tmp_path / "labels.jsonl", sampled), to, suffix)
    assert [(row["values"], row["visits"]) for row in rows] == [([0.5, 1], [2, 1]), ([0.5, 0], [2, 1])]
    assert [row["sources"] for row in rows] == [["rollouts", "rollouts"]] * 2
    assert rows[1]["step_ids"] == [step_id(sampled.problem, node) for node in (("a\n",), ("a\n", "c\n"))]
    assert "parts" not in rows[0]


def test_a_step_after_the_first_error_has_only_an_id(tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"problem": "Why?", "steps": ["a", "b", "c"], "label": 1}])
    [row] = exported(source, "processbench")
    assert (len(set(row["step_ids"])), row["values"], row["visits"]) == (3, [1, 0, None], [0, 0, None])


def test_a_corrected_row_replaces_the_machines_label(tmp_path, sampled):
    labels = written(tmp_path / "labels.jsonl", sampled)
    _, row = exported(labels)
    [review] = read(write_rows(tmp_path / "fixed.jsonl", [row | {"labels": [True, True], "source": "review"}])).reviews
    assert [step_id(review.problem, label.node) for label in review.labels] == row["step_ids"]
    trees = training_trees([labels, written(tmp_path / "imported.jsonl", review)])
    assert [(label.node[-1].strip(), label.value, label.source) for tree in trees for label in tree.labels] == [
        ("b", 1, "rollouts"),
        ("a", 1, "review"),
        ("c", 1, "review"),
    ]


@pytest.mark.parametrize("to", WRITERS)
def test_a_log_keeps_its_context_and_gets_no_new_label(tmp_path, to):
    source = write_rows(tmp_path / "in.jsonl", [PARTIAL])
    [row], [log] = exported(source, to), read(source).labelled
    assert MARK not in json.dumps(row, ensure_ascii=False)
    assert row["step_ids"][0] == step_id(log.problem, log.labels[0].node)
    assert [(value, name) for value, name in zip(row["values"], row["sources"], strict=True) if name] == [(0, "log")]
    [back] = read(tmp_path / "out.jsonl").labelled
    assert back.problem.question.replace(MARK, "") == "System: Be brief.\nUser: What do two pens cost?"
    assert [("\n".join(label.node).replace(MARK, ""), label.value) for label in back.labels] == [
        ('Call price({"item": "pen"})\nResult of price: 3\nAssistant: 2 * 3 = 6.', 0)
    ]


def test_a_corrected_row_of_a_conversation_finds_its_steps(tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [PARTIAL | {"labels": [None, False, False]}])
    [row], [log] = exported(source), read(source).labelled
    fixed = row | {"labels": [True, False], "source": "review"}
    read_back = read(write_rows(tmp_path / "fixed.jsonl", [fixed, fixed | {"completions": ["Other", "text"]}]))
    [review], [skipped] = read_back.reviews, read_back.skipped
    assert review.problem.question == log.problem.question
    assert [step.strip() for step in review.logs[0].steps] == [step.strip() for step in log.logs[0].steps]
    assert [step_id(review.problem, label.node) for label in review.labels] == row["step_ids"]
    assert (skipped["where"][-6:], "`parts`" in skipped["reason"]) == ("line 2", True)


def test_processbench_does_not_call_a_logs_last_unlabelled_steps_correct(tmp_path):
    [row] = exported(write_rows(tmp_path / "in.jsonl", [PARTIAL | {"labels": [True, None, None]}]), "processbench")
    assert (row["steps"], row["label"]) == (['Call price({"item": "pen"})'], -1)


def test_the_last_review_wins_over_other_labels(tmp_path):
    log = {"problem": "Why?", "steps": ["a", "b", "c"], "labels": [True, True, None]}
    reviews = [log | {"source": "review", "labels": [None, rating, "right"]} for rating in ("right", "wrong")]
    other = {"problem": "How?", "steps": ["a"], "labels": ["wrong"], "source": "review"}
    rows = exported(write_rows(tmp_path / "in.jsonl", [reviews[0], log, reviews[1], other]))
    assert [(row["labels"], row["sources"]) for row in rows] == [
        ([True, False, True], ["log", "review", "review"]),
        ([False], ["review"]),
    ]


def test_logs_with_only_outcomes_are_left_out_or_refused(tmp_path, capsys):
    bare = {"messages": chat("How?"), "passed": True}
    assert len(exported(write_rows(tmp_path / "in.jsonl", [PARTIAL, bare]))) == 1
    assert " 1 log " in capsys.readouterr().err
    with pytest.raises(InputError, match=r"annotate\.method"):
        exported(write_rows(tmp_path / "in.jsonl", [bare]))


@pytest.mark.parametrize(("steps", "completions"), [("line", ["a", "b"]), ("paragraph", ["a\nb", "c"])])
def test_a_workspaces_splitter_cuts_its_logs(tmp_path, monkeypatch, steps, completions):
    rows = [
        {"problem": "Why?", "response": "a\nb\n\nc", "labels": each} for each in ([True, False, None], [True, False])
    ]
    source = write_rows(tmp_path / "in.jsonl", rows)
    create_workspace(tmp_path / "work", "logs", [source])
    configure(Workspace(tmp_path / "work"), policy__steps=steps)
    monkeypatch.chdir(tmp_path / "work")
    assert [row["completions"] for row in exported(source)] == [completions]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
def test_trl_takes_an_export(tmp_path, tokenizer, suffix):
    import datasets

    trainer = pytest.importorskip("trl.experimental.prm").PRMTrainer
    plain = {"problem": "Why?", "steps": ["a", "b"], "labels": [True, False]}
    exported(write_rows(tmp_path / "in.jsonl", [plain, PARTIAL]), suffix=suffix)
    load = datasets.Dataset.from_parquet if suffix == ".parquet" else datasets.Dataset.from_json
    rows = load(str(tmp_path / f"out{suffix}"), cache_dir=str(tmp_path / "cache"))
    tokenized = [trainer.tokenize_row(row, tokenizer, "\n", None, None, False, False) for row in rows]
    assert [[label for label in row["labels"] if label >= 0] for row in tokenized] == [[1, 0], [0]]
