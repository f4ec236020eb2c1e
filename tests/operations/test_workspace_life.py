"""One workspace with everything embedded, over a change of policy, of splits, and a clean-up."""

import json
import shutil
from statistics import harmonic_mean

import pytest

from prmflow.core.files import read_json
from prmflow.core.problem import SPLITS
from support.commands import dvc, in_process, prmflow
from support.first_run import versions
from support.simulated import MISTAKE
from support.small import PROBLEMS, configure, small_workspace


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, backbone, policy):
    folder = tmp_path_factory.mktemp("life")
    workspace = small_workspace(folder / "w", "backbone", policy, registry__guards__labels="labels.jsonl")
    shutil.copytree(backbone, workspace.root / "backbone")
    cases = [
        {"problem": each.question, "steps": [f"{word}, {each.extra['steps'][0]}"], "label": label}
        for each in PROBLEMS[300:]
        for word, label in (("So", -1), (MISTAKE, 0))
    ]
    (workspace.root / "labels.jsonl").write_text("".join(json.dumps(each) + "\n" for each in cases))
    estimate = prmflow("doctor", cwd=workspace.root).stdout
    prmflow("run", cwd=workspace.root)
    solutions = sum(read_json(workspace.metrics(f"generate-{split}"))["solutions"] for split in SPLITS)
    assert f"rollouts  {solutions} new" in estimate
    for changes in (
        {"policy__seed": 1, "prepare__validation_share": 0.4, "prepare__split_revision": 2},
        {"policy__seed": 2, "prepare__limit__test": 5},
    ):
        configure(workspace, **changes)
        prmflow("run", cwd=workspace.root)
    return workspace


def decision(workspace, version):
    return json.loads(in_process("models", "list", "--json", cwd=workspace.root))[version - 1]["decisions"][0]


def files(workspace):
    return {file for file in workspace.root.rglob("*") if file.is_file() and ".dvc/tmp" not in str(file)}


def test_the_gate_leaves_out_what_the_champion_trained_on_and_measures_first_errors(workspace):
    figures = decision(workspace, 2)["figures"]
    assert figures["problems_trained_on"] > 10
    assert figures["problems"] == pytest.approx(decision(workspace, 1)["figures"]["problems"], abs=5)
    for version, name in ((1, "f1_to_match"), (2, "f1")):
        printed = in_process("score", "labels.jsonl", "--model", f"models:/prm/{version}", cwd=workspace.root)
        named = [json.loads(line)["first_error"] for line in printed.splitlines()]
        passed, found = named[::2].count(-1), named[1::2].count(0)
        assert 0.5 < figures[name] == pytest.approx(harmonic_mean([passed, found]) / len(named[::2]))


def test_a_changed_model_folder_is_noticed_though_nothing_is_stale(workspace):
    config = workspace.root / "backbone/config.json"
    whole = config.read_text()
    config.write_text(whole.replace("1e-06", "1e-05") + " ")
    result = prmflow("run", cwd=workspace.root, status=2)
    config.write_text(whole)
    assert "train.revision" in result.stderr


def test_gc_frees_what_no_alias_and_no_rollback_needs(workspace, policy):
    in_process("models", "promote", "3", cwd=workspace.root)
    (workspace.checkpoints / "abandoned").mkdir(parents=True)
    before, plan = files(workspace), prmflow("gc", "--dry-run", cwd=workspace.root).stdout
    assert files(workspace) == before
    done = prmflow("gc", cwd=workspace.root).stdout
    assert done == plan.replace("This would free", "Freed")
    for what in ("checkpoints", "earlier policies (1)", "in no split", "DVC's cache", "weights of prm version 2"):
        assert what in done
    assert len(list((workspace.root / "mlartifacts").rglob("model.safetensors"))) == 2
    assert "Nothing to free" in prmflow("gc", cwd=workspace.root).stdout

    requests = len(policy.requests)
    shutil.rmtree(workspace.outputs)
    dvc("checkout", cwd=workspace.root)
    assert "Nothing is new" in prmflow("run", cwd=workspace.root).stdout
    prmflow("reproduce", "1", cwd=workspace.root)  # It fails unless the weights match.
    assert len(policy.requests) == requests
    in_process("models", "rollback", cwd=workspace.root)
    assert versions(workspace.root)[1] == ["champion"]
    assert "prmflow reproduce 2" in prmflow("models", "promote", "2", cwd=workspace.root, status=2).stderr
    prmflow("reproduce", "2", cwd=workspace.root)
