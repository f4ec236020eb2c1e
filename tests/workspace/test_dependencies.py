"""DVC knows of all that a stage reads."""

import json
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from prmflow.config.params import Params
from prmflow.workspace import migration
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.dvc.dependencies import TEMPLATE, declare_dependencies
from prmflow.workspace.dvc.lock_file import STAGES, locked_stages
from prmflow.workspace.dvc.repro import reproduce, stale_stages
from prmflow.workspace.folder import Workspace
from support import TESTS
from support.commands import dvc
from support.small import configure

DOMAIN = "import sizes\nfrom prmflow.domains.math.problems import MathDomain\nclass Mine(MathDomain): pass\n"


@pytest.fixture
def workspace(tmp_path):
    create_workspace(tmp_path / "workspace", "demo", [])
    return Workspace(tmp_path / "workspace")


def declared(text, stage):
    name, _, item = stage.partition("@")
    stage = YAML(typ="safe").load(text.replace("${item}", item).replace("${search.split}", "test"))["stages"][name]
    return stage.get("do", stage)


def test_a_change_to_a_plugin_or_what_it_imports_makes_its_stages_stale_under_plain_dvc_too(workspace):
    (workspace.root / "mine.py").write_text(DOMAIN)
    (workspace.root / "sizes.py").write_text("SIZE = 1\n")
    configure(workspace, domain="mine:Mine")
    reproduce(workspace, "prepare")
    assert stale_stages(workspace, "prepare") == []
    (workspace.root / "sizes.py").write_text("SIZE = 22\n")
    assert "sizes.py" in dvc("status", "prepare", cwd=workspace.root).stdout


def test_plugins_come_and_go_in_the_stages_that_use_them_and_the_users_own_lines_stay(workspace):
    file = workspace.root / "dvc.yaml"
    file.write_text(own := file.read_text().replace("split}.jsonl\n", "split}.jsonl\n      - own.py  # mine\n"))
    for name in ("first", "second"):
        (workspace.root / f"{name}.py").touch()
        assert declare_dependencies(workspace, params := Params(search={"method": f"{name}:search"}))
        assert not declare_dependencies(workspace, params)
        assert [line for line in file.read_text().splitlines() if "plugin" in line] == [f"      - {name}.py  # plugin"]
        assert f"{name}.py" in declared(file.read_text(), "search")["deps"]
    assert declare_dependencies(workspace, Params())
    assert file.read_text() == own


def test_an_installed_plugin_is_followed_through_a_lock_file(workspace, tmp_path, monkeypatch):
    (package := tmp_path / "site/team").mkdir(parents=True)
    monkeypatch.syspath_prepend(package.parent)
    locks = set()
    for code in ("A = 1", "A = 2"):
        (package / "__init__.py").write_text(code)
        declare_dependencies(workspace, Params(annotate={"method": "team.labels:annotate"}))
        locks.add((workspace.root / "plugins.lock").read_text())
    assert len(locks) == 2
    assert "plugins.lock" in declared((workspace.root / "dvc.yaml").read_text(), "annotate")["deps"]


def test_the_pipeline_of_an_earlier_release_learns_what_evaluate_reads(workspace):
    file = workspace.root / "dvc.yaml"
    file.write_text(file.read_text().replace("annotate.mutation, train,", "annotate.mutation,"))
    assert declare_dependencies(workspace, Params())
    assert "train" in declared(file.read_text(), "evaluate")["params"]


def test_an_earlier_pipeline_gets_the_headline_and_new_outputs_and_keeps_the_users_options(workspace):
    file, own = workspace.root / "dvc.yaml", {"metrics/steps.json": {"cache": False}}
    earlier = re.sub(r"(?s)  headline:.*?\n\n", "", file.read_text())
    figures = "      - metrics/evaluate.json\n      - metrics/steps.json\n      - metrics/robustness.json\n"
    file.write_text(earlier.replace(figures, f"    metrics: [metrics/evaluate.json, {json.dumps(own)}]\n"))
    assert declare_dependencies(workspace, Params())
    evaluate = declared(file.read_text(), "evaluate")
    assert (evaluate["outs"][-2:], "metrics" in evaluate) == ([own, "metrics/robustness.json"], False)
    assert declared(file.read_text(), "headline") == declared(TEMPLATE.read_text(), "headline")


def test_an_earlier_pipeline_trains_again_only_for_a_splitter_that_is_not_the_default(workspace):
    file = workspace.root / "dvc.yaml"
    current = file.read_text()
    file.write_text(current.replace("policy.steps, policy.step_pattern, algorithms.train", "algorithms.train"))
    assert not declare_dependencies(workspace, Params())
    assert declare_dependencies(workspace, Params(policy={"steps": "paragraph"}))
    assert set(declared(file.read_text(), "train")["params"]) == set(declared(current, "train")["params"])
    assert not declare_dependencies(workspace, Params())


def test_the_first_formats_model_becomes_the_weights_and_a_current_lock_is_not_parsed(workspace, monkeypatch):
    file, stage = workspace.root / "dvc.yaml", {"deps": [{"path": "outputs/model"}], "outs": []}
    current = file.read_text()
    file.write_text(current.replace("      - outputs/model\n", "", 1).replace("outputs/weights", "outputs/model"))
    locked = {"train": {"outs": [{"path": "outputs/model", "md5": "abc"}]}, "evaluate": stage}
    workspace.lock_file.write_text(json.dumps({"stages": locked}))
    assert declare_dependencies(workspace, Params())
    for name, key in product(("train", "evaluate"), ("deps", "outs")):
        assert sorted(declared(file.read_text(), name)[key]) == sorted(declared(current, name)[key])
    assert locked_stages(workspace)["train"]["outs"] == [{"path": "outputs/weights", "md5": "abc"}]

    monkeypatch.setattr(migration, "all_stages", pytest.fail)
    assert not declare_dependencies(workspace, Params())


@pytest.mark.parametrize("stage", [each for each in STAGES if each not in ("generate@test", "generate@extra")])
def test_a_stage_reads_only_what_it_declares(first_run, tmp_path, stage):
    root = shutil.copytree(first_run.snapshot, tmp_path / "clone", ignore=shutil.ignore_patterns("ml*", "cache"))
    first_run.point_at_server(root)
    if stage == "train":
        configure(Workspace(root), train__epochs=1)
    spy = TESTS / "support/spy.py"
    command = [sys.executable, spy, tmp_path / "read.json", *stage.split("@")]
    subprocess.run(command, cwd=root, check=True, capture_output=True)
    read, entry = json.loads((tmp_path / "read.json").read_text()), declared(TEMPLATE.read_text(), stage)

    files = [*entry["deps"], *entry["outs"]]
    assert [path for path in read["files"] if not any(map(Path(path).is_relative_to, files))] == []
    # Run-time settings shape no output.
    keys = [f"{key}." for key in (*entry["params"], "runtime")]
    assert read["params"]
    assert [key for key in read["params"] if not any(f"{key}.".startswith(each) for each in keys)] == []
