"""From logs to the gate, the summary and the report, and then again with corrections."""

import json
import re

import mlflow
import pytest

from prmflow.core.steps import MARK
from prmflow.core.tree import read_trees
from prmflow.evaluation.figures import StepFigures, read_corrections
from prmflow.model.scores import ScoringConfig
from prmflow.pages.report.summary import on_corrections
from prmflow.registry.card import decisions_on
from prmflow.workspace.folder import Workspace
from support.commands import in_process, prmflow, set_options
from support.logs import agent_logs, write_rows

HOSTILE = "<b>a.b & c</b>"


def rows():
    for row in agent_logs(160):
        row["Topic"] = row.pop("topic").replace("farm", HOSTILE)
        yield row


def review(tree):
    """It says the opposite of the log's outcome."""
    log = tree.logs[0]
    labels = [None, "wrong" if log.correct else "right", None]
    return {"source": "review", "problem": tree.problem.question, "steps": log.path, "labels": labels}


@pytest.mark.presets
def test_logs_are_gated_sliced_and_corrected(tmp_path, wide):
    write_rows(tmp_path / "logs.jsonl", rows())
    prmflow("init", "w", "--data", "logs.jsonl", cwd=tmp_path)
    workspace = Workspace(tmp_path / "w")
    settings = {"train.backbone": wide, "prepare.near_duplicate": 1}
    settings["registry.metric"] = "step_auc"
    refused = prmflow("run", *set_options(settings | {"evaluate.slices": "[topics]"}), cwd=workspace.root, status=2)
    assert "id, passed, topic" in refused.stderr
    assert not workspace.samples("train").exists()

    first = prmflow("run", "--set", "evaluate.slices=[topic]", cwd=workspace.root).stdout
    assert re.search(r"registry\.metric.*step_auc", first)
    assert read_corrections(workspace.metrics("steps")) is None
    client = mlflow.MlflowClient(f"sqlite:///{workspace.root / 'mlflow.db'}")
    version = client.get_model_version("prm", 1)
    assert "outcome_lead" in client.get_run(version.run_id).data.metrics
    assert "outcome_auc_to_beat" in decisions_on(version)[-1]["figures"]
    assert StepFigures.read(workspace.metrics("steps"))["test"].outcome_auc.percent() in version.description

    assert ScoringConfig.load(workspace.model).steps == "paragraph"
    measured = json.loads(
        in_process("evaluate", "../logs.jsonl", "--model", "outputs/model", "--json", cwd=workspace.root)
    )
    trained_on = sum(len(tree.logs) for tree in read_trees(workspace.imported("train")))
    assert 20 < measured["solutions"] <= 160 - trained_on < 160
    assert measured["outcome_auc"] > 0.8

    prmflow("models", "promote", 1, cwd=workspace.root)
    train, test = (list(read_trees(workspace.imported(split))) for split in ("train", "test"))
    write_rows(workspace.root / "data/reviews.jsonl", map(review, [*train[:12], test[0]]))
    second = prmflow("run", "--set", "registry.guards.slices=[topic]", cwd=workspace.root).stdout
    corrections, [line] = read_corrections(workspace.metrics("steps")), on_corrections(workspace)
    assert (corrections.reviewed, corrections.held_out) == (12, 1)
    assert re.findall(r"\d+", line) == [str(corrections.agreed), "12", "1"]
    assert (line in second, "train.source_weights" in line) == (True, False)
    assert decisions_on(client.get_model_version("prm", 2))[-1]["champion"] == "1"

    page = workspace.report.read_text()
    assert "&lt;b&gt;a.b &amp; c&lt;/b&gt;" in page
    assert '<span class="context">Result of price: 3</span>' in page
    assert "review and outcome" in page
    assert MARK not in page + second
    assert HOSTILE not in page
