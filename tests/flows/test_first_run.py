"""The real flow, with DVC, DeepSpeed, Prefect and MLflow, on a tiny backbone and a simulated policy's server."""

import json
import subprocess
import sys

import mlflow
import pytest

from prmflow.core.files import read_json
from prmflow.core.tree import read_trees
from prmflow.data.builtin import builtin_problems
from prmflow.pipeline.workspace import Workspace
from prmflow.reward.scores import SCORING_FORMAT
from support import TESTS
from support.commands import dvc, in_process, prmflow
from support.first_run import results, stages_run, versions
from support.simulated import MISTAKE

PROBLEM = builtin_problems(1000)[-1]
RIGHT = [f"So, {step}" for step in PROBLEM.extra["steps"][:-1]] + PROBLEM.extra["steps"][-1:]
WRONG = [RIGHT[0], RIGHT[1].replace("So", MISTAKE), *RIGHT[2:]]
LOST = [*WRONG[:-1], "The answer is 0."]
SOLUTIONS = [{"problem": PROBLEM.question, "steps": steps} for steps in (RIGHT, WRONG)]


def test_a_first_model_that_beats_chance_becomes_the_champion(first_run):
    assert versions(first_run.root) == {1: ["challenger", "champion"]}
    assert "beats majority vote" in first_run.output
    test = json.loads((first_run.root / "metrics/evaluate.json").read_text())["test"]
    assert test["problems"] == 40
    assert 0 < test["best_of_n"]["gain_low"] <= test["best_of_n"]["gain"] <= test["best_of_n"]["gain_high"]
    assert test["pass_at_1"]["accuracy"] < test["best_of_n"]["accuracy"] <= test["pass_at_n"]["accuracy"]


def test_annotation_grows_the_trees_that_generate_began(first_run):
    workspace = Workspace(first_run.root)
    pairs = list(zip(read_trees(workspace.samples("train")), read_trees(workspace.labels), strict=True))
    assert all(grown.rollouts[:4] == begun.rollouts for begun, grown in pairs)
    assert max(len(grown.rollouts) for _, grown in pairs) == 4 + 8


def test_the_command_that_a_run_suggests_works(first_run):
    command = first_run.output.splitlines()[-1]
    first_run.point_at_server(first_run.root)
    output = subprocess.run(command, shell=True, cwd=first_run.root, capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[-1].startswith("Answer: ")
    assert MISTAKE not in output


def test_the_champion_loads_through_pyfunc_in_a_new_process_and_gives_the_same_scores(first_run, tmp_path):
    (tmp_path / "solutions.jsonl").write_text("".join(json.dumps(each) + "\n" for each in SOLUTIONS))
    champion, folder = (
        [
            json.loads(line)
            for line in in_process("score", tmp_path / "solutions.jsonl", *model, cwd=first_run.root).splitlines()
        ]
        for model in ([], ["--model", "outputs/model"])
    )
    program = (
        "import mlflow, pandas; model = mlflow.pyfunc.load_model('models:/prm@champion');"
        f"print(model.predict(pandas.DataFrame({SOLUTIONS})).to_json(orient='records'))"
    )
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=first_run.root).splitlines()[-1])
    for other in (champion, folder):
        assert [row["scores"] for row in loaded] == [pytest.approx(row["scores"], abs=1e-6) for row in other]
    assert folder == champion
    assert [row["first_error"] for row in loaded] == [row["first_error"] for row in champion] == [-1, 1]


def test_mlflow_holds_params_curves_metrics_and_lineage(first_run):
    client = mlflow.MlflowClient(f"sqlite:///{first_run.root / 'mlflow.db'}")
    version = client.get_model_version_by_alias("prm", "champion")
    run = client.get_run(version.run_id)
    assert run.data.params["train.learning_rate"] == "0.003"
    assert len(client.get_metric_history(version.run_id, "train.loss")) == run.data.metrics["train.steps"]
    assert [point.step for point in client.get_metric_history(version.run_id, "by_samples.test.best_of_n")] == [
        1,
        2,
        4,
        8,
    ]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=first_run.root, text=True).strip()
    assert version.tags.keys() >= json.loads((TESTS / "fixtures/format-1/version-tags.json").read_text()).keys()
    assert version.tags["prmflow.commit"] == commit
    assert json.loads(version.tags["prmflow.params"])["prepare"]["limit"]["train"] == 130
    assert (
        json.loads(version.tags["prmflow.data_md5"])["outputs/labels.jsonl"]
        in (first_run.root / "dvc.lock").read_text()
    )


def test_dvc_shows_the_metrics_and_plots(first_run, tmp_path):
    assert "best_of_n" in dvc("metrics", "show", "--json", cwd=first_run.root).stdout
    plots = json.loads(dvc("plots", "show", "--json", "--out", tmp_path, cwd=first_run.root).stdout)
    assert "errors" not in plots
    assert [bool(plot["content"]["data"]["values"]) for [plot] in plots["data"].values()] == [True] * 4


def test_a_second_run_reruns_nothing_and_registers_nothing(first_run):
    before, requests = results(first_run.root), len(first_run.server.requests)
    (first_run.root / ".dvc/tmp/rwlock").write_text("")  # As a run that was stopped may leave it.
    second = prmflow("run", "--set", f"runtime.urls=[{first_run.server.url}/v1]", cwd=first_run.root)
    assert (stages_run(second), len(first_run.server.requests)) == ([], requests)
    assert "Nothing is new" in second.stdout
    assert "No new model" in second.stdout
    assert results(first_run.root) == before
    client = mlflow.MlflowClient(f"sqlite:///{first_run.root / 'mlflow.db'}")
    assert len(client.search_model_versions()) == 1
    experiment = client.get_experiment_by_name("prm").experiment_id
    assert len(client.search_runs([experiment], "tags.`prmflow.logged` = 'true'")) == 1


def test_evaluate_finds_first_errors_and_reranks_a_file(first_run, tmp_path):
    cases = [each | {"label": label} for each, label in zip(SOLUTIONS, (-1, 1), strict=True)]
    logged = [
        {"problem": PROBLEM.question, "answer": PROBLEM.answer, "response": "\n".join(each)}
        for each in (RIGHT, LOST, LOST)
    ]
    figures = []
    for rows in (cases, logged):
        (tmp_path / "file.json").write_text(json.dumps(rows))
        figures.append(json.loads(in_process("evaluate", tmp_path / "file.json", "--json", cwd=first_run.root)))
    assert figures[0]["f1"] == 1
    assert (
        figures[0]["threshold"] == read_json(Workspace(first_run.root).calibration, SCORING_FORMAT)["card"]["threshold"]
    )
    assert (figures[1]["majority_vote"]["accuracy"], figures[1]["best_of_n"]["accuracy"]) == (0, 1)
