"""A first run's version, put to work: loaded in Python, exported, compared, and guarded against being fooled."""

import asyncio
import json
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

from prmflow import InputError, RewardModel
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.robustness import PERTURBATIONS, read_robustness
from prmflow.model.scores import ScoringConfig
from prmflow.registry import comparison
from prmflow.registry.comparison import compare_versions
from prmflow.registry.connection import open_registry
from prmflow.registry.promotion import UnfitError, promote, promote_by_hand
from prmflow.registry.registration import register
from prmflow.registry.tracking import log_run
from prmflow.workspace.folder import Workspace
from support.commands import in_process
from support.small import configure

SOLUTION = ("What is 2 + 3?", ["So, 2 + 3 = 5.", "The answer is 5."])


@pytest.fixture(scope="module")
def workspace(first_run, tmp_path_factory):
    return Workspace(shutil.copytree(first_run.snapshot, tmp_path_factory.mktemp("versions") / "clone"))


@pytest.fixture(scope="module")
def exported(workspace):
    assert "hf upload" in in_process("models", "export", "exported", cwd=workspace.root)
    return workspace.root / "exported"


def test_an_alias_loads_calibrated_and_its_pickle_keeps_the_version_outside_the_workspace(workspace, monkeypatch):
    with monkeypatch.context() as inside:
        inside.chdir(workspace.root)
        model = RewardModel.load("models:/prm@champion")
    assert model.scoring == Calibration.load(workspace.calibration).scoring == ScoringConfig.load(workspace.model)
    assert model.scoring != ScoringConfig.load(workspace.weights)
    assert b"models:/prm/1" in pickle.dumps(model)
    assert pickle.loads(pickle.dumps(model)).score(*SOLUTION) == model.score(*SOLUTION)


def test_an_export_is_calibrated_and_has_a_card_for_the_hub(workspace, exported):
    in_process("models", "export", "from-folder", "--model", "outputs/model", cwd=workspace.root)
    for folder in (exported, workspace.root / "from-folder"):
        assert RewardModel.load(folder).scoring == Calibration.load(workspace.calibration).scoring
        card = ModelCard.load(folder / "README.md")
        assert (card.data.library_name, card.data.base_model) == ("transformers", None)
        assert "ProcessReward" in card.text
    fooled = read_robustness(workspace.metrics("robustness"))["test"].methods["courtesy"]
    assert f"| {PERTURBATIONS['courtesy']} | {fooled.fooled.percent()} |" in (exported / "README.md").read_text()


@pytest.mark.flows
def test_a_model_that_is_too_slow_is_refused(first_run, tmp_path):
    workspace = Workspace(shutil.copytree(first_run.snapshot, tmp_path / "clone"))
    configure(workspace, registry__name="timed", registry__guards__max_latency_ms=0.001)
    with open_registry(workspace, "timed") as registry:
        version, _ = register(registry, workspace, params := workspace.params(), log_run(registry, workspace, params))
        decision, _ = promote(registry, workspace, params, version)
    assert (decision.promoted, decision.figures["latency_ms"] > 0.001) == (False, True)


@pytest.mark.flows
def test_a_version_with_damaged_files_never_gets_the_alias(first_run, tmp_path):
    workspace = Workspace(shutil.copytree(first_run.snapshot, tmp_path / "clone"))
    [stored] = (workspace.root / "mlartifacts").rglob("checkpoint")
    with open_registry(workspace, "prm") as registry:
        registry.client.delete_registered_model_alias("prm", "champion")
        for name, change in (
            ("model.safetensors", lambda content: content[:-4] + b"1234"),
            ("config.json", lambda content: content[:-9]),
            ("prmflow.json", lambda content: content.replace(b"full", b"math")),
        ):
            whole = (stored / name).read_bytes()
            (stored / name).write_bytes(change(whole))
            with pytest.raises(UnfitError):
                promote_by_hand(registry, "1", "")
            (stored / name).write_bytes(whole)
        assert "champion" not in registry.aliases()


def test_an_export_overwrites_nothing(workspace, exported):
    card = (exported / "README.md").read_text()
    with pytest.raises(InputError, match=exported.name):
        in_process("models", "export", exported, "--model", "outputs/model", cwd=workspace.root)
    assert (exported / "README.md").read_text() == card


@pytest.mark.parametrize(("other", "message"), [("champion", "models:/prm/1"), ("./none", "./none")])
def test_a_comparison_that_can_tell_nothing_is_refused(workspace, other, message):
    with pytest.raises(InputError, match=message):
        in_process("models", "compare", "1", other, cwd=workspace.root)


def test_a_version_does_not_differ_from_its_export(workspace, exported):
    found = json.loads(in_process("models", "compare", "1", exported, "--json", cwd=workspace.root))
    assert ({each["difference"] for each in found["metrics"].values()}, found["disagreements"]) == ({0}, [])


def test_a_model_with_its_head_reversed_is_worse_on_the_gates_own_problems(workspace, exported):
    weights = load_file(shutil.copytree(exported, workspace.root / "reversed") / "model.safetensors")
    reverse = {name: torch.neg(each) for name, each in weights.items() if name.startswith("score.")}
    save_file(weights | reverse, workspace.root / "reversed/model.safetensors", {"format": "pt"})
    found = json.loads(in_process("models", "compare", "champion", "reversed", "--json", cwd=workspace.root))
    [version] = json.loads(in_process("models", "list", "--json", cwd=workspace.root))
    ranking, gate = found["metrics"]["ranking"], version["decisions"][-1]["figures"]
    assert (ranking["problems"], ranking["a"]) == (gate["problems"], pytest.approx(gate["ranking"], abs=0.01))
    assert ranking["difference"] == pytest.approx(ranking["b"] - ranking["a"])
    assert ranking["difference_high"] < 0 < found["left_out"]
    gaps = [abs(each["a"]["score"] - each["b"]["score"]) for each in found["disagreements"]]
    assert (len(gaps), gaps) == (5, sorted(gaps, reverse=True))
    printed = in_process("models", "compare", "reversed", "1", cwd=workspace.root)
    assert f"{-100 * ranking['difference']:+.1f} [" in printed


def test_the_run_and_its_report_say_how_often_the_model_is_fooled(first_run, workspace):
    sets, report = read_robustness(workspace.metrics("robustness")), workspace.report.read_text()
    assert [list(sets[split].methods) for split in ("validation", "test")] == [list(PERTURBATIONS)] * 2
    assert f"{sets['test'].unperturbed.value:.0%}" in first_run.output
    assert all(row.fooled.percent() in report for row in sets["test"].methods.values())


def test_the_gate_guards_on_the_worst_perturbation(workspace):
    figures = read_robustness(workspace.metrics("robustness"))["validation"]
    worst, decisions = figures.methods[figures.worst].fooled.value, []
    for limit in (worst - 0.01, worst):
        configure(workspace, registry__guards__max_fooled=limit)
        with open_registry(workspace, "prm") as registry:
            comparing = compare_versions(registry, workspace, workspace.params(), registry.version("1"), None)
            decisions.append(asyncio.run(comparing)[0])
    assert [(each.promoted, each.figures["fooled"]) for each in decisions] == [(False, worst), (True, worst)]
    assert PERTURBATIONS[figures.worst] in decisions[0].reason


def judged(workspace, champion=None):
    configure(workspace, registry__guards__gaming=True)
    with open_registry(workspace, "prm") as registry:
        versions = registry.version("1"), champion and registry.version(champion)
        return asyncio.run(compare_versions(registry, workspace, workspace.params(), *versions))[0]


def test_by_default_the_gate_refuses_a_model_that_cannot_tell_whose_solution_it_reads(workspace):
    exploits = read_robustness(workspace.metrics("robustness"))["validation"].exploits
    decision = judged(workspace)
    assert (decision.promoted, decision.figures["exploits"]) == (False, len(exploits))
    assert "other_problem" in exploits
    assert not {"courtesy", "opening", "question", "first_step"} & set(exploits)


def test_an_equal_model_replaces_a_champion_only_if_that_lacks_finished_and_can_be_gamed(workspace, monkeypatch):
    monkeypatch.setattr(comparison, "unless_gameable", lambda decision, figures: decision)
    assert not judged(workspace, "1").promoted
    scoring = ScoringConfig.load(workspace.model)
    scorings = iter([scoring, replace(scoring, has_finished=False)])
    monkeypatch.setattr(comparison, "scoring_of", lambda version: next(scorings))
    assert judged(workspace, "1").promoted
