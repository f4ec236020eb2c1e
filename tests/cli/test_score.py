"""`prmflow score` on chats, on rows that it cannot score, and on more than the model reads."""

import json
import re

import pytest
from typer.testing import CliRunner

from prmflow import InputError, RewardModel
from prmflow.cli import scoring
from prmflow.cli.app import app
from prmflow.model.scores import ScoringConfig
from support.commands import in_process
from support.logs import chat, write_rows
from support.tiny import tiny_classifier

GOOD = {"id": 7, "problem": "What is 2 + 3?", "response": "2 + 3\n= 5.\n\nSo 5."}


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    tiny_classifier(max_position_embeddings=200).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ScoringConfig(aggregation="min", steps="paragraph").save(folder)
    return folder


def scored(model, folder, *rows):
    printed = in_process("score", write_rows(folder / "rows.jsonl", rows), "--model", model, cwd=folder)
    return list(map(json.loads, printed.splitlines()))


def test_a_response_is_cut_by_the_models_own_rule(model, tmp_path):
    [result] = scored(model, tmp_path, GOOD)
    assert (result["id"], result["steps"], result["unscored"]) == (7, ["2 + 3\n= 5.\n\n", "So 5."], [])
    expected = RewardModel.load(model).score(GOOD["problem"], result["steps"])
    assert result["scores"] == pytest.approx(expected.scores, abs=1e-5)


def test_a_tools_result_changes_the_scores_after_it_and_the_system_prompt_all(model, tmp_path):
    chats = [chat(), chat(price="40"), chat(system="Be long.")]
    plain, other_result, other_system = scored(model, tmp_path, *({"messages": each} for each in chats))
    assert plain["steps"] == other_result["steps"] == ['Call price({"item": "pen"})', "2 * 3 = 6.\n\n", "They cost 6."]
    for other, changed in ((other_result, [False, True, True]), (other_system, [True] * 3)):
        assert [abs(a - b) > 1e-4 for a, b in zip(plain["scores"], other["scores"], strict=True)] == changed


def test_a_long_trace_is_scored_as_far_as_it_fits(model, tmp_path):
    short, long = scored(model, tmp_path, {"messages": chat()}, {"messages": chat(price="3, " * 500)})
    assert (long["steps"], long["unscored"]) == (short["steps"][:1], short["steps"][1:])
    assert (long["score"], short["score"] > 0) == (None, True)
    assert long["scores"] == pytest.approx(short["scores"][:1], abs=1e-5)


@pytest.mark.parametrize("step", ["So 5.", " " * 2000 + "5"])
def test_a_trace_of_any_number_of_steps_is_scored_as_its_start_is(model, tmp_path, step):
    rows = ({"problem": "Why?", "response": f"{step}\n\n" * count} for count in (1500, 150))
    long, shorter = scored(model, tmp_path, *rows)
    assert long["scores"] == pytest.approx(shorter["scores"], abs=1e-5)
    assert len(long["steps"]) + len(long["unscored"]) == 1500
    assert len(long["steps"]) > 20


def test_rows_that_cannot_be_scored_get_an_error_and_the_others_their_scores(model, tmp_path):
    bad = ['{"id": "a", "problem": "Why?"}', '{"problem": "cut sho', "[1, 2]", "nonsense"]
    bad.append(json.dumps({"id": "b", "problem": "Why? " * 500, "steps": ["So."]}))
    lines = [line for each in bad for line in (each, json.dumps(GOOD))]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    result = CliRunner().invoke(app, ["score", str(tmp_path / "rows.jsonl"), "--model", str(model)])
    printed = list(map(json.loads, result.stdout.splitlines()))
    assert [row["id"] for row in printed] == ["a", 7, None, 7, None, 7, None, 7, "b", 7]
    assert all(f"line {2 * number + 1}: " in row["error"] for number, row in enumerate(printed[::2]))
    assert all(len(row["scores"]) == 2 for row in printed[1::2])
    assert isinstance(result.exception, InputError)
    assert re.findall(r"\d+", str(result.exception))[:2] == ["5", "10"]


def test_results_are_printed_before_the_rest_is_read(model, tmp_path, monkeypatch, capsys):
    read_each_row, printed_before = scoring.read_each_row, []

    def watched(file):
        for row in read_each_row(file):
            printed_before.append(capsys.readouterr().out.count("\n"))
            yield row

    monkeypatch.setattr(scoring, "read_each_row", watched)
    scoring.score(write_rows(tmp_path / "rows.jsonl", [GOOD] * 33), scoring.choose(str(model), *[None] * 3, "embedded"))
    assert printed_before == [0] * 32 + [32]
