"""`prmflow doctor` on a workspace that has not run yet."""

import re
from contextlib import chdir

import pytest
from typer.testing import CliRunner

from prmflow import InputError
from prmflow.cli.app import app
from support.server import serving
from support.small import PROBLEMS, configure, small_workspace


@pytest.fixture
def workspace(tmp_path, backbone, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # So that the doctor's own setting does not outlast it.
    with serving("simulated") as server:
        yield small_workspace(tmp_path / "w", backbone, server, PROBLEMS[:40])


def doctor(workspace):
    with chdir(workspace.root):
        result = CliRunner().invoke(app, ["doctor"])
    return {name: verdict for verdict, name in re.findall(r"(?m)^(ok|FAIL) +(\w+)", result.stdout)}, result


def test_each_check_is_reported_and_only_a_sound_workspace_gets_an_estimate(workspace):
    verdicts, result = doctor(workspace)
    assert verdicts == dict.fromkeys(["hardware", "data", "models", "policy", "mlflow", "prefect", "remote"], "ok")
    samples = workspace.params().generate.samples
    assert 40 * samples.train < int(re.search(r"rollouts +(\d+)", result.stdout)[1]) < 40 * samples.validation
    assert result.exception is None

    configure(workspace, train__backbone="./absent")
    later, result = doctor(workspace)
    assert later == verdicts | {"models": "FAIL"}
    assert isinstance(result.exception, InputError)
    assert "rollouts" not in result.stdout
