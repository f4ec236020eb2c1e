"""A split never changes once it is given."""

import random
import shutil
from collections import defaultdict

import pytest

from prmflow import InputError
from prmflow.core.problem import FROM_LOG, LOGGED, read_problems
from prmflow.core.steps import own_text
from prmflow.core.tree import read_trees
from prmflow.data.placement import SplitsLock
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.dvc import repro
from prmflow.workspace.folder import Workspace, git
from prmflow.workspace.sweep import read_grid, side_workspace
from support.commands import dvc
from support.logs import chat, write_rows
from support.splitting import FORMATS, prepared, question, splits_of


def log(text, group, reply="So 1."):
    return {"messages": chat(text, reply=reply), "passed": True, "group": group}


def contents(splits):
    trees = {name: [tree.to_record() for tree in own] for name, own in splits.labelled.items()}
    return splits.problems, trees, splits.left_out


def random_row(rng, kind, is_first):
    """Later rows repeat questions, nearly repeat them, mix up their groups, and mark them."""
    text = question(rng.randrange(10**6 if is_first and rng.random() < 0.5 else 80))
    text += rng.choice(["", "", "", " again"])
    row = FORMATS[kind](text)
    if rng.random() < 0.5:
        row["group"] = f"group {rng.randrange(60)}"
    if not is_first and rng.random() < 0.1:
        row["split"] = rng.choice(["validation", "test"])
    return row


@pytest.mark.parametrize("seed", range(12))
def test_no_sequence_of_changes_moves_a_question_or_trains_on_a_held_out_one(tmp_path, seed):
    rng, lock, params, data = random.Random(seed), SplitsLock(), {}, tmp_path / "data"
    kinds = rng.choice([["log"], ["problem"], ["trl", "log"], ["problem", "log", "trl"]])
    only_adds, ever, marked, before = seed % 2 == 0, defaultdict(set), set(), {}
    for step in range(6):
        for kind in kinds:
            rows = [random_row(rng, kind, not step) for _ in range(15 if step else 50)]
            write_rows(data / f"{rng.randrange(10**9)}.jsonl", rows)
            texts = (row.get("question") or row.get("prompt") or row["messages"][1]["content"] for row in rows)
            marked |= {(text, kind == "log") for text, row in zip(texts, rows, strict=True) if "split" in row}
        if step:
            params |= {"validation_share": rng.uniform(0.1, 0.4), "test_share": rng.uniform(0.1, 0.4)}
        if not only_adds:
            params["limit"] = {name: rng.choice([None, 5, 12]) for name in ("train", "validation", "test")}
            if step > 2:
                min(data.iterdir(), key=lambda file: file.stat().st_size).unlink()
                marked = set()
        splits = prepared(data, lock, **params)
        now = splits_of(splits)
        trained = (*splits.problems["train"], *(tree.problem for tree in splits.labelled["train"]))
        assert marked.isdisjoint((own_text(each.question), FROM_LOG in each.extra) for each in trained)
        if only_adds:
            assert [
                text for text, own in before.items() if text not in dict(marked) and not own <= now.get(text, set())
            ] == []
        for text, own in (before := now).items():
            # A near twin counts as the same question while both are in the data.
            ever[text.removesuffix(" again") if only_adds else text] |= own
        for name, trees in splits.labelled.items():
            for group in {tree.problem.group for tree in trees} - {""}:
                ever[group].add(name)
        assert [key for key, own in ever.items() if "train" in own and len(own) > 1] == []

        lock.write(tmp_path / "splits.lock")
        again = SplitsLock.read(tmp_path / "splits.lock", 1)
        assert (contents(prepared(data, again, **params)), again) == (contents(splits), lock)


@pytest.mark.parametrize("name", ["a.jsonl", "z.jsonl"])
def test_logs_stay_where_they_are_when_their_questions_come_again_in_other_groups(tmp_path, name):
    def replies(splits):
        trees = [(name, tree) for name, own in splits.labelled.items() for tree in own]
        return {(own_text(each.steps[-1]), name) for name, tree in trees for each in tree.logs}

    lock, numbers = SplitsLock(), range(60)
    write_rows(tmp_path / "m.jsonl", [log(question(each), f"g{each}", f"Old {each}") for each in numbers])
    before = dict(replies(prepared(tmp_path, lock)))
    rows = [log(question(each), f"g{each + 1}", f"Mixed {each}") for each in numbers[:-1]]
    write_rows(tmp_path / name, rows + [log(question(each), f"session {each}", f"New {each}") for each in numbers])
    after = dict(replies(prepared(tmp_path, lock)))
    for each in numbers[:-1]:
        own, other = before[f"Old {each}"], before[f"Old {each + 1}"]
        assert (after[f"Old {each}"], after[f"New {each}"]) == (own, own)
        assert after.get(f"Mixed {each}") == (own if (own == "train") == (other == "train") else None)


def test_a_copy_of_a_problem_in_a_colliding_group_brings_no_solution_and_takes_no_problem_away(tmp_path):
    lock, rows = SplitsLock(), [FORMATS["problem"](question(each)) | {"group": each} for each in range(40)]
    write_rows(tmp_path / "m.jsonl", rows)
    before = prepared(tmp_path, lock).problems
    trained, tested = before["train"][0], before["test"][0]
    copy = {"question": trained.question.upper(), "answer": "7", "group": tested.group, "response": "So 1."}
    write_rows(tmp_path / "a.jsonl", [copy])
    [found] = (each for each in prepared(tmp_path, lock).problems["train"] if each.question.lower() == trained.question)
    assert (found.group, LOGGED in found.extra) == (trained.group, False)


def test_new_shares_and_marks_move_nothing_until_the_revision_is_raised(tmp_path):
    rows, lock = [FORMATS["problem"](question(each)) for each in range(60)], SplitsLock()
    write_rows(tmp_path / "a.jsonl", rows)
    first = prepared(tmp_path, lock)
    late, before = first.problems["train"][0].question, splits_of(first)
    write_rows(tmp_path / "test.jsonl", [FORMATS["problem"](late)])
    kept = prepared(tmp_path, lock, validation_share=0.5, test_share=0.01)
    assert splits_of(kept) == {text: own for text, own in before.items() if text != late}
    assert (first.unmoved, kept.unmoved > 20, kept.left_out["split_conflicts"]) == (0, True, 1)
    afresh = splits_of(prepared(tmp_path, SplitsLock(2, lock.hashes), validation_share=0.5))
    assert (afresh, afresh[late]) == (splits_of(prepared(tmp_path, validation_share=0.5)), {"test"})


def test_what_a_held_out_set_had_is_not_trained_on_once_the_set_is_gone(tmp_path):
    rows, lock = [FORMATS["problem"](question(each)) for each in range(60)], SplitsLock()
    write_rows(tmp_path / "a.jsonl", rows)
    write_rows(tmp_path / "held_out/set.jsonl", rows[:20])
    before = prepared(tmp_path, lock).problems["train"]
    shutil.rmtree(tmp_path / "held_out")
    assert prepared(tmp_path, lock).problems["train"] == before


@pytest.mark.parametrize("text", ['{"format": 2}', '{"format": 1, "train": "abc"}', "<<<<<<< HEAD"])
def test_a_lock_that_cannot_be_read_is_refused(tmp_path, text):
    (tmp_path / "splits.lock").write_text(text)
    with pytest.raises(InputError, match=r"splits\.lock"):
        SplitsLock.read(tmp_path / "splits.lock", 1)


def test_a_sweep_cannot_vary_the_shares():
    with pytest.raises(InputError, match=r"prepare\.test_share"):
        read_grid(["prepare.test_share=0.1,0.2"])


@pytest.mark.flows
def test_a_workspace_keeps_its_splits_without_a_lock_and_shares_it_with_sweeps_and_experiments(tmp_path):
    def outputs(workspace):
        trees = (
            (name, tree) for name in ("train", "validation", "test") for tree in read_trees(workspace.imported(name))
        )
        assert read_problems(workspace.problems("train")) == []
        return {(own_text(tree.problem.question), name) for name, tree in trees}

    def add(name, numbers):
        write_rows(workspace.root / "data" / name, [log(question(each), f"{name} {each // 2}") for each in numbers])

    create_workspace(tmp_path / "w", "logs", [write_rows(tmp_path / "m.jsonl", [log(question(0), "secret")])])
    workspace = Workspace(tmp_path / "w")
    add("n.jsonl", range(1, 60))
    dvc("repro", "prepare", cwd=workspace.root)
    before, text = outputs(workspace), workspace.splits_lock.read_text()
    assert ("secret" in text, question(0)[:6] in text) == (False, False)

    workspace.splits_lock.unlink()  # As an earlier release leaves it.
    add("z.jsonl", range(70))
    with side_workspace(workspace) as side:
        shutil.copy(workspace.params_file, side.params_file)
        repro.reproduce(side, "prepare")
        assert before < (swept := outputs(side))
    size = len(SplitsLock.read(workspace.splits_lock, 1))

    add("zz.jsonl", range(200, 210))
    git(workspace.root, "add", "data")
    dvc("exp", "run", "--temp", "prepare", cwd=workspace.root)
    assert len(SplitsLock.read(workspace.splits_lock, 1)) > size
    dvc("repro", "prepare", cwd=workspace.root)
    assert swept < outputs(workspace)
