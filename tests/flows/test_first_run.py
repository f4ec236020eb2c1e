"""The real flow, with DVC, DeepSpeed, Prefect and MLflow, on a tiny backbone and a simulated policy's server."""

import json
import shutil
import subprocess
import sys

import mlflow
import pytest
from prmflow.flows.retrain import NOTHING_NEW

from compatibility.releases import differences
from prmflow.core.files import read_json
from prmflow.core.tree import read_trees
from prmflow.data.builtin import builtin_problems
from prmflow.evaluation.figures import FIGURES_FORMAT
from prmflow.model.scores import SCORING_FORMAT
from prmflow.workspace.folder import Workspace, git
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
    test = json.loads((first_run.root / "metrics/evaluate.json").read_text())["test"]
    assert test["problems"] == 40
    assert f"{100 * test['best_of_n']['gain']:+.1f} [" in first_run.output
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


def test_mlflows_server_takes_the_rows_that_score_takes_and_its_own_example(first_run, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
    chat = [
        {"role": "user", "content": PROBLEM.question},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
        {"role": "assistant", "content": "\n".join(WRONG)},
    ]
    rows = [
        SOLUTIONS[0],
        {"question": PROBLEM.question, "response": "\n".join(WRONG)},
        {"messages": chat, "system": "Be brief.", "tools": [{"type": "function", "function": {"name": "add"}}]},
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    expected = map(json.loads, in_process("score", tmp_path / "rows.jsonl", cwd=first_run.root).splitlines())
    program = (
        "import json, sys, mlflow; from mlflow.pyfunc.scoring_server import invocations\n"
        "model = mlflow.pyfunc.load_model('models:/prm@champion')\n"
        "for body in (json.dumps({'dataframe_records': model.input_example.to_dict('records')}), sys.argv[1]):\n"
        "    print(invocations(body, 'application/json', model, model.metadata.get_input_schema()).response)\n"
        "try: invocations(json.dumps({'dataframe_records': [{'problem': '?'}]}), 'application/json', model, None)\n"
        "except mlflow.MlflowException as error: assert 'Row 1' in error.message\n"
        "else: sys.exit(1)"
    )
    command = [sys.executable, "-c", program, json.dumps({"dataframe_records": rows})]
    output = subprocess.check_output(command, cwd=first_run.root, text=True)
    example, served = (json.loads(line)["predictions"] for line in output.splitlines()[-2:])
    assert (len(example[0]["scores"]), "NaN" in output) == (2, False)
    for own, other in zip(served, expected, strict=True):
        assert not differences(own, {name: value for name, value in other.items() if name != "id"})


def test_mlflow_holds_params_the_headline_and_lineage(first_run):
    client = mlflow.MlflowClient(f"sqlite:///{first_run.root / 'mlflow.db'}")
    version = client.get_model_version_by_alias("prm", "champion")
    run = client.get_run(version.run_id)
    assert run.data.params["train.learning_rate"] == "0.003"
    headline = json.loads((first_run.root / "headline.json").read_text())
    assert {name: value for name, value in run.data.metrics.items() if "/" not in name} == headline
    assert client.get_registered_model("prm").description
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=first_run.root, text=True).strip()
    assert version.tags.keys() >= json.loads((TESTS / "fixtures/format-1/version-tags.json").read_text()).keys()
    assert version.tags["prmflow.commit"] == run.data.tags["mlflow.source.git.commit"] == commit
    inputs = {each.dataset.name: json.loads(each.dataset.profile)["num_rows"] for each in run.inputs.dataset_inputs}
    assert inputs == {"train": 130, "validation": 32, "test": 40}
    assert json.loads(version.tags["prmflow.params"])["prepare"]["limit"]["train"] == 130
    assert (
        json.loads(version.tags["prmflow.data_md5"])["outputs/labels.jsonl"]
        in (first_run.root / "dvc.lock").read_text()
    )


def test_the_mlflow_run_spans_the_flow_and_has_each_step_of_training_at_its_own_time(first_run):
    client = mlflow.MlflowClient(f"sqlite:///{first_run.snapshot / 'mlflow.db'}")
    run = client.get_run(client.get_model_version("prm", "1").run_id)
    seconds = {name: value for name, value in run.data.metrics.items() if name.startswith("seconds/")}
    assert run.info.status == "FINISHED"
    assert (run.info.end_time - run.info.start_time) / 1000 > sum(seconds.values()) > seconds["seconds/train"] > 0
    assert run.data.metrics["tokens/annotate"] == read_json(first_run.root / "metrics/annotate.json")["tokens"]

    def history(name):
        return sorted(client.get_metric_history(run.info.run_id, f"train/{name}"), key=lambda point: point.step)

    losses = [point["loss"] for point in read_json(first_run.root / "metrics/plots/loss.json")["points"]]
    assert [point.value for point in history("loss")] == losses
    times = [point.timestamp for point in history("loss")]
    assert run.info.start_time < times[0] < times[len(times) // 2] < times[-1] < run.info.end_time
    assert max(point.value for point in history("learning_rate")) == pytest.approx(0.003)
    assert [sum(point.value > 0 for point in history(name)) for name in ("grad_norm", "tokens_per_second")] == [
        len(losses)
    ] * 2
    assert history("held_out_loss")[-1].value < 0.8 * history("held_out_loss")[0].value


def test_a_version_is_traced_to_the_commit_that_the_run_asks_for(first_run, tmp_path):
    root = shutil.copytree(first_run.snapshot, tmp_path / "copy")

    def traced():
        return json.loads(in_process("models", "list", "--json", cwd=root))[0]["commit"]

    assert traced() is None
    [command] = [line for line in first_run.output.splitlines() if "git add" in line]
    identity = "git config user.name A && git config user.email a@localhost"
    subprocess.run(f"{identity} && {command}", shell=True, cwd=root, check=True, capture_output=True)
    commit = git(root, "rev-parse", "HEAD")
    assert git(root, "status", "--porcelain") == ""
    (root / "dvc.lock").write_text("schema: '2.0'\n")
    git(root, "commit", "--all", "--message", "A later run")
    assert traced() == commit != git(root, "rev-parse", "HEAD")


def test_dvc_shows_a_headline_that_fits_a_terminal_and_the_plots(first_run, tmp_path):
    header, row = dvc("metrics", "show", cwd=first_run.root).stdout.strip().splitlines()
    figures = dict(zip(header.split(), row.split(), strict=True))
    validation = read_json(first_run.root / "metrics/evaluate.json", FIGURES_FORMAT)["validation"]
    assert len(header) <= 120
    assert float(figures["vote"]) == round(100 * validation["majority_vote"]["accuracy"], 1)
    assert float(figures["reranked"]) - float(figures["vote"]) == pytest.approx(float(figures["gain"]), abs=0.11)
    plots = json.loads(dvc("plots", "show", "--json", "--out", tmp_path, cwd=first_run.root).stdout)
    assert "errors" not in plots
    assert [bool(plot["content"]["data"]["values"]) for [plot] in plots["data"].values()] == [True] * 4


def test_a_second_run_reruns_nothing_and_registers_nothing(first_run):
    before, requests = results(first_run.root), len(first_run.server.requests)
    (first_run.root / ".dvc/tmp/rwlock").write_text("")  # As a run that was stopped may leave it.
    second = prmflow("run", "--set", f"runtime.urls=[{first_run.server.url}/v1]", cwd=first_run.root)
    assert (stages_run(second), len(first_run.server.requests)) == ([], requests)
    assert NOTHING_NEW in second.stdout
    assert results(first_run.root) == before
    client = mlflow.MlflowClient(f"sqlite:///{first_run.root / 'mlflow.db'}")
    assert len(client.search_model_versions()) == 1
    experiment = client.get_experiment_by_name("prm").experiment_id
    assert len(client.search_runs([experiment])) == 2, "the first run, and the champion's history"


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
