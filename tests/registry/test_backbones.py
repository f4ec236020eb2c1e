"""Heads on one frozen backbone, which is stored once."""

import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForTokenClassification

from prmflow import RewardModel
from prmflow.core.errors import RunError
from prmflow.registry.backbones import SharedFiles, stored_sizes
from prmflow.registry.connection import open_registry
from prmflow.registry.garbage import old_weights
from prmflow.registry.promotion import UnfitError, check_loading
from prmflow.registry.registration import register
from prmflow.registry.tracking import log_run
from prmflow.workspace.dvc import repro
from prmflow.workspace.folder import Workspace
from support import TESTS
from support.commands import in_process
from support.small import configure

pytestmark = pytest.mark.flows
SOLUTION = "What is 2 + 3?", ["2 + 3 = 5.", "The answer is 5."]


def registered(workspace):
    with open_registry(workspace, "frozen") as registry:
        params = workspace.params()
        return register(registry, workspace, params, log_run(registry, workspace, params))[0]


@pytest.fixture(scope="module")
def two_versions(first_run, wide, tmp_path_factory):
    """Also gives the files that the second one added."""
    workspace = Workspace(shutil.copytree(first_run.snapshot, tmp_path_factory.mktemp("frozen") / "workspace"))
    frozen = {"train__mode": "frozen", "train__backbone": wide, "evaluate__perturbed_problems": 0}
    for loss in ("soft", "hard"):
        before = set(workspace.root.rglob("*"))
        configure(workspace, **frozen, train__loss=loss, registry__name="frozen")
        repro.reproduce(workspace, "train", "evaluate")
        registered(workspace)
    return workspace, [file for file in set(workspace.root.rglob("*")) - before if file.is_file()]


@pytest.fixture
def workspace(two_versions, tmp_path):
    return Workspace(shutil.copytree(two_versions[0].root, tmp_path / "copy"))


def test_a_second_head_adds_no_file_of_its_backbone_to_dvc_or_to_mlflow(two_versions):
    workspace, added = two_versions
    shards = {file.read_bytes() for file in workspace.model.glob("backbone-*")}
    contents = [file.read_bytes() for file in added]
    assert len(shards) > 1
    assert shards.isdisjoint(contents)
    assert contents.count((workspace.model / "head.safetensors").read_bytes()) == 2


def test_a_version_survives_its_siblings_gc_and_loads_as_a_pyfunc_and_as_a_stock_export(workspace, tmp_path):
    with open_registry(workspace, "frozen") as registry:
        [garbage] = old_weights(registry, workspace, rollbacks=0)
        garbage.free()
        assert old_weights(registry, workspace, rollbacks=0) == []
    expected = RewardModel.load(workspace.model).score(*SOLUTION).scores
    shutil.rmtree(workspace.outputs)

    row = dict(zip(("problem", "steps"), SOLUTION, strict=True))
    program = f"import mlflow; print(mlflow.pyfunc.load_model('models:/frozen/2').predict([{row}])['scores'][0])"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=workspace.root)
    assert json.loads(output.splitlines()[-1]) == pytest.approx(expected)

    in_process("models", "export", tmp_path / "export", "--model", "models:/frozen/2", cwd=workspace.root)
    _, report = AutoModelForTokenClassification.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not report["missing_keys"]
    assert not any(file.is_symlink() for file in (tmp_path / "export").iterdir())
    assert RewardModel.load(tmp_path / "export").score(*SOLUTION).scores == pytest.approx(expected)


def test_gc_frees_the_files_of_a_backbone_with_the_last_version_that_uses_them(workspace):
    shard = workspace.model / "backbone-0.safetensors"
    save_file({name: 2 * each for name, each in load_file(shard).items()}, shard, {"format": "pt"})
    configure(workspace, evaluate__threshold=0.3)
    number = registered(workspace)
    with open_registry(workspace, "frozen") as registry:
        shared = registry.shared_files(registry.version(number))
        assert set(stored_sizes(shared.model_id)) > set(shared.hashes.values())
        for garbage in old_weights(registry, workspace, rollbacks=0):
            garbage.free()
        assert set(stored_sizes(shared.model_id)) == set(shared.hashes.values())


def test_a_damaged_file_of_the_backbone_bars_promotion_until_the_next_run_has_stored_it_again(workspace):
    with open_registry(workspace, "frozen") as registry:
        digest = registry.shared_files(registry.version("2")).hashes["backbone-0.safetensors"]
        [file] = (workspace.root / "mlartifacts").rglob(digest)
        file.write_bytes(file.read_bytes()[:-4] + b"1234")
        with pytest.raises(UnfitError):
            check_loading(registry, "2")
        with pytest.raises(RunError), registry.checkpoint("1"):
            pass
    assert registered(workspace) == "2"
    assert file.read_bytes() == (workspace.model / "backbone-0.safetensors").read_bytes()


def test_a_stored_listing_opens():
    shared = SharedFiles.load(TESTS / "fixtures/records-3/shared.json")
    assert (shared.model_id, shared.hashes) == ("m-" + 32 * "0", {"backbone-0.safetensors": 64 * "a"})
