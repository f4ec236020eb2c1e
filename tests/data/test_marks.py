"""Rows that the data holds out are never trained on, whatever their format and however the data says so."""

import json
from itertools import product

import openpyxl
import pytest

from prmflow import InputError
from prmflow.config.data_stages import PrepareParams
from prmflow.core.labels import labelled_path
from prmflow.core.problem import Problem
from prmflow.core.steps import own_text
from prmflow.core.tree import tree_writer
from prmflow.data.collection import collect
from prmflow.data.sources import splits_named
from prmflow.domains.math.problems import MathDomain
from support.commands import in_process
from support.logs import write_rows
from support.splitting import FORMATS, prepared, question, splits_of

MARKED = [question(number) for number in range(100, 120)]


def write_others(folder, kind):
    write_rows(folder / "rest.jsonl", [FORMATS[kind](question(number)) for number in range(40)])


def splits_of_marked(folder, **params):
    found = splits_of(prepared(folder, **params))
    return {split for each in MARKED for split in found.get(each, [None])}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        ("more.jsonl", {"split": "test"}, "test"),
        ("more.jsonl", {"Split": " Dev "}, "validation"),
        ("more.jsonl", {"metadata": {"split": "VAL"}}, "validation"),
        ("validation.jsonl", {}, "validation"),
        ("Test/part-0.jsonl", {"split": "train"}, "test"),
        ("train_test_split/valid-00000-of-00002.jsonl", {}, "validation"),
        ("train_and_test.jsonl", {"split": "test"}, "test"),
    ],
)
def test_marked_rows_are_held_out(tmp_path, kind, name, columns, expected):
    write_others(tmp_path, kind)
    write_rows(tmp_path / name, [FORMATS[kind](each) | columns for each in MARKED])
    assert splits_of_marked(tmp_path) == {expected}


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ({"validation"}, "val valid Validation DEV cv_fold0_dev valid-00001-of-00004 devset val2017 myValSet"),
        ({"test"}, "test gsm8k_test test_gsm8k test.v2 Testing eval evaluation TestSet held-out holdout testmini"),
        ({"train"}, "train Training train_sft phase2_train"),
        (set(), "latest contest devices values interval medieval retrieval invalid unit_tests HumanEval 2026-10 année"),
    ],
)
def test_only_whole_words_name_a_split(expected, names):
    assert [name for name in names.split() if splits_named(name) != expected] == []


def test_folders_above_the_data_folder_mark_nothing(tmp_path):
    write_others(tmp_path / "test/dev", "problem")
    assert prepared(tmp_path / "test/dev").problems["train"]


def test_sheets_wrappers_and_trees_are_marked_too(tmp_path):
    write_others(tmp_path, "problem")
    rows, book = [FORMATS["problem"](each) for each in MARKED], openpyxl.Workbook()
    book.active.title = "Dev set"
    for cells in (rows[0].keys(), *(row.values() for row in rows[:5])):
        book.active.append(list(cells))
    book.save(tmp_path / "book.xlsx")
    (tmp_path / "a.json").write_text(json.dumps({"validation": rows[5:10]}))
    (tmp_path / "b.json").write_text(json.dumps({"split": "val", "data": rows[10:15]}))
    with tree_writer(tmp_path / "trees.jsonl") as write:
        for each in MARKED[15:]:
            write(labelled_path(Problem(each, "", {"split": "validation"}), ["So."], [1], "people"))
    assert splits_of_marked(tmp_path) == {"validation"}


def test_a_marked_log_holds_out_the_problem_that_it_is_given_to(tmp_path):
    write_others(tmp_path, "problem")
    write_rows(tmp_path / "gold.jsonl", [FORMATS["problem"](each) for each in MARKED])
    write_rows(tmp_path / "val.jsonl", [{"problem": each.upper(), "response": "So 1.", "passed": 1} for each in MARKED])
    assert splits_of_marked(tmp_path) == {"validation"}


@pytest.mark.parametrize("row", [{"response": "So 1."}, {"source": "review", "steps": ["So."], "labels": ["right"]}])
def test_a_marked_row_that_cannot_be_judged_on_is_left_out(tmp_path, row):
    write_others(tmp_path, "problem")
    write_rows(tmp_path / "test.jsonl", [{"problem": each} | row for each in MARKED])
    assert splits_of_marked(tmp_path) == {None}


@pytest.mark.parametrize("kind", ["problem", "trl", "log"])
@pytest.mark.parametrize(("others", "is_trained_on"), [("", False), ("train", True)])
def test_a_group_follows_its_marked_rows_unless_the_data_divides_it(tmp_path, kind, others, is_trained_on):
    write_others(tmp_path, kind)
    cells = product(range(10), ("test", others))
    rows = [{"group": group, "split": split} for group, split in cells]
    write_rows(tmp_path / "more.jsonl", [FORMATS[kind](each) | row for each, row in zip(MARKED, rows, strict=True)])
    found = splits_of(prepared(tmp_path))
    assert all(found[each] == {"test"} for each in MARKED[::2])
    assert any(found[each] == {"train"} for each in MARKED[1::2]) == is_trained_on


def test_a_name_for_both_sides_is_refused(tmp_path):
    write_rows(tmp_path / "train_val.jsonl", [FORMATS["problem"](each) for each in MARKED])
    with pytest.raises(InputError, match="train_val"):
        prepared(tmp_path)


def test_data_show_gives_each_mark(tmp_path):
    rows = [
        FORMATS["log"](each) | {"split": split} for each, split in zip(MARKED, ["dev", "ood", "train"], strict=False)
    ]
    file = write_rows(tmp_path / "logs.jsonl", rows)
    shown = map(json.loads, in_process("data", "show", file, "--json", cwd=tmp_path).splitlines())
    assert [(own_text(row["question"]), row.get("split")) for row in shown] == [
        (MARKED[0], "validation"),
        (MARKED[1], None),
        (MARKED[2], None),
    ]


@pytest.mark.parametrize("to", ["trl", "math-shepherd", "processbench"])
def test_converted_labels_stay_held_out(tmp_path, to):
    write_others(tmp_path / "data", "trl")
    source = write_rows(tmp_path / "dev.jsonl", [FORMATS["trl"](each) for each in MARKED])
    in_process("data", "convert", source, "data/converted.parquet", "--to", to, cwd=tmp_path)
    assert splits_of_marked(tmp_path / "data") == {"validation"}


def test_a_value_that_names_no_split_is_reported(tmp_path, capsys):
    write_rows(tmp_path / "a.jsonl", [FORMATS["trl"](each) | {"split": "tset"} for each in MARKED])
    collect(PrepareParams(data=str(tmp_path)), MathDomain()).marks.report()
    assert "tset" in capsys.readouterr().err
