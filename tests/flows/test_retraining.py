"""What a change costs after a first run."""

import hashlib
import html
import json
import shutil

import pytest

from prmflow.core.problem import ON_BUILTIN
from prmflow.model.scores import ScoringConfig
from prmflow.registry.connection import open_registry
from prmflow.workspace.folder import Workspace
from support.commands import dvc, in_process, prmflow, set_options
from support.first_run import results, stages_run, versions
from support.server import serving


@pytest.fixture
def clone(first_run, tmp_path):
    root = shutil.copytree(first_run.snapshot, tmp_path / "clone")
    first_run.point_at_server(root)
    return root


def test_a_training_parameter_reruns_train_and_what_follows_and_a_worse_model_is_refused(clone):
    result = prmflow("run", *set_options({"train.learning_rate": "1e-9", "train.epochs": 1}), cwd=clone)
    assert "registry.min_problems" not in result.stderr
    assert stages_run(result) == ["train", "evaluate", "search"]
    [decision] = json.loads(in_process("models", "list", "--json", cwd=clone))[1]["decisions"]
    assert (decision["promoted"], decision["champion"], decision["reason"] in result.stdout) == (False, "1", True)
    assert result.stdout.endswith("--model models:/prm/2\n")
    assert versions(clone) == {1: ["champion"], 2: ["challenger"]}
    lead = decision["figures"]["ranking"] - decision["figures"]["ranking_to_beat"]
    assert f"{100 * lead:.1f}" in (clone / "report.html").read_text()
    assert len(list((clone / "mlartifacts").rglob("model.safetensors"))) == 2, "a copy keeps its models to itself"


def test_plain_dvc_repro_in_a_clone_samples_only_what_is_new(first_run, clone):
    shutil.rmtree(clone / ".prmflow")
    params = clone / "params.yaml"
    params.write_text(params.read_text().replace("    test: 8 ", "    test: 10"))
    requests = len(first_run.server.requests)
    output = dvc("repro", "evaluate", cwd=clone).stdout
    assert [line for line in output.splitlines() if line.startswith("Running")] == [
        "Running stage 'generate@test':",
        "Running stage 'evaluate':",
    ]
    assert [request["n"] for request in first_run.server.requests[requests:]] == [2] * 40


def test_a_policy_that_is_never_right_stops_the_run_and_harms_no_result(clone):
    before = results(clone)
    with serving("hopeless", error_rate=1) as server:
        settings = {"policy.model": "hopeless", "runtime.urls": [server.url], "registry.min_problems": 999}
        result = prmflow("run", *set_options(settings), cwd=clone, status=2)
    assert "policy.model" in result.stderr.partition("error:")[2]
    assert "registry.min_problems" in result.stderr, "that is said before the sampling"
    assert results(clone) == before


def test_the_doctor_stores_a_setting_and_foresees_that_the_gate_will_refuse(clone):
    result = prmflow("doctor", "--set", "registry.min_problems=999", cwd=clone)
    assert "registry.min_problems (999)" in result.stderr
    assert Workspace(clone).params().registry.min_problems == 999


def test_a_new_threshold_is_a_new_version_and_a_report_that_fails_leaves_the_run_whole(clone):
    (clone / "report.html").unlink()
    (clone / "report.html").mkdir()
    result = prmflow("run", "--set", "evaluate.threshold=0.123", cwd=clone)
    assert stages_run(result) == ["evaluate", "search"]
    assert "prmflow models promote 2" in result.stdout
    assert "`prmflow report`" in result.stderr
    in_process("models", "promote", "2", cwd=clone)
    with open_registry(Workspace(clone), "prm") as registry, registry.checkpoint("2") as folder:
        assert ScoringConfig.load(folder).threshold == 0.123
    assert versions(clone) == {1: [], 2: ["challenger", "champion"]}
    in_process("models", "rollback", cwd=clone)
    assert versions(clone) == {1: ["champion"], 2: []}


def test_a_cut_file_in_the_cache_is_named_and_costs_only_its_stage(first_run, clone):
    before, requests = results(clone), len(first_run.server.requests)
    samples, weights = clone / "outputs/samples/test.jsonl", clone / "outputs/weights/model.safetensors"
    for output in (samples, weights):
        md5 = hashlib.md5(output.read_bytes()).hexdigest()
        (cached := clone / ".dvc/cache/files/md5" / md5[:2] / md5[2:]).chmod(0o644)
        cached.write_bytes(cached.read_bytes()[:5000])
        cached.chmod(0o444)
    samples.unlink()
    result = prmflow("run", cwd=clone)
    assert (str(samples) in result.stderr, str(weights) in result.stderr) == (True, True)
    assert "generate@test: 320 solutions" in result.stderr
    assert "train" not in stages_run(result)
    assert (results(clone), len(first_run.server.requests)) == (before, requests)


def test_built_in_problems_are_named_in_the_summary_the_report_and_the_card(first_run):
    [card] = (first_run.snapshot / "mlartifacts").rglob("model_card.md")
    for text in (first_run.output, (first_run.snapshot / "report.html").read_text(), card.read_text()):
        assert ON_BUILTIN in html.unescape(text)
