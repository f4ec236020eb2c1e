"""A team's loop: logs in, a champion out, then twelve corrections and a retraining."""

import json

import pytest

from prmflow.config.document import read_document
from prmflow.core.tree import read_trees
from support.commands import in_process, prmflow
from support.first_run import versions
from support.logs import agent_logs, write_rows

LOGS = list(agent_logs(200))


@pytest.mark.parametrize(
    ("rows", "steps", "metric"),
    [
        (LOGS, "paragraph", "outcome_auc"),
        ([{"problem": "Why?", "response": "a\nb", "result": "pass"}], "line", "outcome_auc"),
        ([{"problem": "Why?", "response": "a\nb\n\nc", "labels": [None, None, True]}], "line", "step_auc"),
    ],
)
def test_init_reads_its_settings_off_the_logs(tmp_path, rows, steps, metric):
    printed = in_process("init", "prm", "--data", write_rows(tmp_path / "logs.jsonl", rows), cwd=tmp_path)
    params = read_document(tmp_path / "prm/params.yaml")
    assert "from the preset logs" in printed
    assert (params["policy"]["steps"], params["registry"]["metric"]) == (steps, metric)


@pytest.mark.flows
def test_logs_train_a_champion_that_corrections_then_change(tmp_path, backbone):
    root, file = tmp_path / "prm", write_rows(tmp_path / "logs.jsonl", LOGS)
    in_process("init", root, "--data", file, cwd=tmp_path)
    prmflow("run", "--set", f"train.backbone={backbone}", "--set", "train.precision=fp32", cwd=root)
    assert json.loads((root / "metrics/steps.json").read_text())["validation"]["outcome_auc"] > 0.9
    assert list(versions(root)) == [1]
    assert json.loads((root / "outputs/model/prmflow.json").read_text())["steps"] == "paragraph"
    measured = json.loads(in_process("evaluate", file, "--model", "outputs/model", "--json", cwd=root))
    assert measured["outcome_auc"] > 0.9

    # The call in a failed log was right, though the log's outcome blames it too.
    failed = [tree for tree in read_trees(root / "outputs/imported/train.jsonl") if not tree.logs[0].correct][:12]
    rows = [{"problem": tree.problem.question, "steps": tree.logs[0].steps[:1]} for tree in failed]

    def first_scores():
        printed = in_process("score", write_rows(tmp_path / "rows.jsonl", rows), "--model", "outputs/model", cwd=root)
        return [json.loads(line)["score"] for line in printed.splitlines()]

    before = first_scores()
    write_rows(root / "data/reviews.jsonl", (row | {"labels": ["right"], "source": "review"} for row in rows))
    assert "of the 12 reviewed steps" in prmflow("run", cwd=root).stdout
    assert all(now > then for now, then in zip(first_scores(), before, strict=True))
