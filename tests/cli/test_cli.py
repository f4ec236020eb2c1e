import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from prmflow.config.document import list_presets
from prmflow.config.params import Params
from prmflow.core.files import read_json, write_json
from prmflow.evaluation.figures import Estimate, StepFigures
from prmflow.evaluation.gate import Decision
from prmflow.evaluation.tables import caution, finding
from prmflow.pages.report.summary import decision_lines, next_command, results
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.folder import Workspace
from support import TESTS
from support.commands import dvc, prmflow


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    for name in ("train.jsonl", "test.jsonl"):
        (folder / name).write_text(f'{{"question": "From {name}", "answer": 1}}\n')
    prmflow("init", "w", "--preset", "gsm8k", "--data", "train.jsonl", "--data", "test.jsonl", cwd=folder)
    return Workspace(folder / "w")


def test_help_imports_none_of_the_heavy_tools():
    program = "import sys, prmflow.cli.app; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "typer" in modules
    assert not modules & {"torch", "transformers", "mlflow", "prefect", "dvc", "numpy", "pydantic"}


@pytest.mark.parametrize("module", ["running", "scoring"])
def test_a_command_reports_a_mistake_before_it_waits_for_the_heavy_tools(module):
    program = f"import sys, prmflow.cli.{module}; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not modules & {"torch", "transformers", "mlflow", "prefect"}


def test_the_version_is_the_installed_one(tmp_path):
    assert prmflow("--version", cwd=tmp_path).stdout == f"prmflow {version('prmflow')}\n"


def test_presets_are_listed_name_first(tmp_path):
    lines = prmflow("init", "--list", cwd=tmp_path).stdout.splitlines()
    assert [line.split()[0] for line in lines] == list(list_presets())


def test_data_replaces_the_presets_problems(workspace):
    assert sorted(file.name for file in (workspace.root / "data").glob("*.jsonl")) == ["test.jsonl", "train.jsonl"]
    assert (workspace.params().prepare.hub, workspace.params().policy.prompt) == ([], "chat")


def test_the_checkout_is_a_workspace_and_another_can_live_inside_it(tmp_path):
    checkout = TESTS.parent
    for name in subprocess.check_output(["git", "ls-files"], cwd=checkout, text=True).splitlines():
        if (checkout / name).exists():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkout / name, tmp_path / name)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    prmflow("init", "inner", cwd=tmp_path)
    assert not (tmp_path / "inner/.git").exists()
    assert sorted(dvc("stage", "list", "--all", "--name-only", cwd=tmp_path).stdout.split()) == sorted(
        [*STAGES, "headline"]
    )
    for root in (tmp_path, tmp_path / "inner"):
        dvc("repro", "prepare", cwd=root)
        assert (root / "outputs/problems/train.jsonl").exists()


def test_an_empty_split_stops_plain_dvc_with_its_remedy(workspace):
    assert re.search(r"error: .*\b(train|validation)\b.*\b2\b", dvc("repro", cwd=workspace.root, status=255).stderr)
    assert not workspace.problems("train").exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["init", "new", "--preset", "gsm"], "code, cpu, demo"),
        (["init", "new", "--data", "absent.csv"], "absent.csv"),
        (["init", "new", "--data", "params.yaml"], ".jsonl"),
        (["init", "../w"], "../w"),
        (["run", "--set", "train.epoch=1"], "train.epochs"),
        (["schedule", "--cron", "0 25 * * *"], "0 25 * * *"),
        (["score", "absent.jsonl"], "absent.jsonl"),
        (["solve", "1 + 1?"], "champion"),
        (["solve", "1 + 1?", "--model", "models:/prm/7"], "version 7"),
        (["solve", "1 + 1?", "--model", "challenger"], "models:/prm@challenger"),
        (["solve", "1 + 1?", "--model", "mine@best"], "models:/mine@best"),
        (["doctor", "--set", "train.epoch=1"], "train.epochs"),
        (["solve", "1 + 1?", "--model", "data"], "config.json"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(workspace, arguments, named):
    result = prmflow(*arguments, cwd=workspace.root, status=2)
    assert named in result.stderr
    assert result.stdout == ""
    assert not (workspace.root / "new").exists()


def test_a_run_needs_a_workspace(tmp_path):
    assert "prmflow init" in prmflow("run", cwd=tmp_path, status=2).stderr


def test_two_runs_do_not_overlap(workspace):
    with workspace.locked():
        before = workspace.params_file.read_bytes()
        assert str(workspace.root) in prmflow("run", "--set", "train.seed=1", cwd=workspace.root, status=1).stderr
    assert workspace.params_file.read_bytes() == before


def test_the_summary_has_every_table_and_names_the_model(tmp_path):
    fixtures, workspace = TESTS / "fixtures/format-1", Workspace(tmp_path)
    figures = read_json(fixtures / "evaluate.json")["test"]
    metrics = {
        "prepare": {"left_out": {"over_limit": 0}},
        "evaluate": dict.fromkeys(["validation", "test", "held_out/quiz"], figures),
        "steps": read_json(fixtures / "steps.json"),
        "search": {},
    }
    for name, content in metrics.items():
        write_json(workspace.metrics(name), content)
    write_json(workspace.calibration, {"picker": "weighted_vote", "problem_ids": ["a"]})
    decision = Decision(False, "no.")
    suggestion = next_command(workspace, Params(registry={"name": "mine"}), "3", False)
    output = "\n".join([*results(workspace), *decision_lines("mine", "3", True, decision), suggestion])
    threshold = StepFigures.read(workspace.metrics("steps"))["test"].threshold
    for fact in ("held_out/quiz", f"{threshold:.3f}", "mine version 3", "models:/mine/3"):
        assert fact in output


@pytest.mark.parametrize(
    ("low", "high", "words"), [(0.01, 0.2, "beats"), (0, 0.2, "no measurable gain"), (-0.2, -0.01, "is worse than")]
)
def test_a_finding_follows_the_interval(low, high, words):
    gain = Estimate((low + high) / 2, low, high)
    many, few = (finding("test", "weighted vote", gain, "majority vote", problems) for problems in (10, 9))
    assert (words in many, words in few, "too few to tell" in few) == (True, False, True)


def test_scores_come_with_a_caution_unless_they_rank_above_chance():
    assert not caution(Estimate(0.6, 0.51, 0.7))
    assert caution(Estimate(0.6, 0.5, 0.7))
    assert caution(None), "no problem had both a right and a wrong solution"
