"""A damaged file is named, and only what it held is made again."""

import os
import re
from pathlib import Path

import pytest

from prmflow.core.completions import Completion
from prmflow.core.errors import InputError
from prmflow.core.files import atomic_write
from prmflow.core.problem import read_problems, write_problems
from prmflow.core.tree import read_trees, read_trees_of
from prmflow.evaluation.samples import ProblemSamples, Sample, read_samples, write_samples
from support.labelled import labelled_trees, saved
from support.scripted import Scripted
from support.small import PROBLEMS


@pytest.mark.parametrize("bad", [b"{", b"\0" * 40, b"\xff\xfe", b"[1]", b"{}", b'{"start": 3}', b""])
@pytest.mark.parametrize(("line", "drawn_again"), [(0, []), (2, [1])])
def test_a_bad_line_in_a_journal_costs_its_own_sample(tmp_path, capsys, bad, line, drawn_again):
    expected = Scripted().sample(range(3), store=tmp_path)
    [journal] = tmp_path.rglob("*.jsonl")
    lines = journal.read_bytes().split(b"\n")
    journal.write_bytes(b"\n".join([*lines[:line], bad, *lines[line + 1 :]]))
    engine = Scripted()
    assert engine.sample(range(3), store=tmp_path) == engine.sample(range(3), store=tmp_path) == expected
    assert [request.n for request in engine.requests] == drawn_again
    assert re.findall(rf"{re.escape(str(journal))}\D*(\d+)", capsys.readouterr().err) == [str(line + 1)]


def test_half_a_surrogate_pair_in_a_sample_is_no_damage(tmp_path):
    engine = Scripted(Completion("\ud83d\nThe answer is 4.", 5, "end_token"))
    assert engine.sample(store=tmp_path) == engine.sample(store=tmp_path)
    assert len(engine.requests) == 1


@pytest.mark.parametrize("kept", [10, -10])
@pytest.mark.parametrize(
    ("write", "read"),
    [
        (lambda path: write_problems(path, PROBLEMS[:2]), read_problems),
        (lambda path: saved(labelled_trees(PROBLEMS[:2]), path), read_trees),
        (lambda path: saved(labelled_trees(PROBLEMS[:2]), path), lambda path: read_trees_of(path, {PROBLEMS[1].id})),
        (lambda path: write_samples(path, [ProblemSamples("a", [Sample(0, True, 1, [0.5])])]), read_samples),
    ],
)
def test_a_cut_output_is_named(tmp_path, write, read, kept):
    write(path := tmp_path / "output.jsonl")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"output\.jsonl.*dvc repro --force"):
        list(read(path))


@pytest.fixture
def flushed(monkeypatch):
    """The names that files had when they were flushed."""
    names = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: names.append(Path(f"/proc/self/fd/{descriptor}").readlink()))
    return names


def test_an_output_reaches_the_disk_before_it_takes_its_name(tmp_path, flushed):
    with atomic_write(tmp_path / "model") as draft:
        draft.mkdir()
        (draft / "weights").write_text("1")
    assert flushed == [draft / "weights", draft, tmp_path]


def test_samples_reach_the_disk_as_they_are_stored(tmp_path, flushed):
    Scripted().sample(store=tmp_path)
    assert flushed[-1] == next(tmp_path.rglob("*.jsonl"))
