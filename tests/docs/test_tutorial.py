"""The tutorial's own commands, in one shell, with a tiny backbone and a simulated policy in place of the downloads."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from mlflow import MlflowClient

from support import TESTS
from support.server import serving

pytestmark = pytest.mark.flows

TUTORIAL = (TESTS.parent / "docs/tutorial.md").read_text()
COMMAND = re.compile(r"^\$ (.*<<'EOF'\n(?s:.*?)\nEOF|.*)\n", re.MULTILINE)
HANG_SECONDS = 1500


@dataclass
class Step:
    command: str
    shown: list[str]
    printed: str = ""


def tutorial_steps():
    """The `console` blocks. The one `sh` block installs prmflow, which the tests' own environment has done."""
    steps = []
    for block in re.findall(r"```console\n(.*?)```", TUTORIAL, re.DOTALL):
        parts = COMMAND.split(block)[1:]
        for command, output in zip(parts[::2], parts[1::2], strict=True):
            steps.append(Step(command, [line for line in output.splitlines() if line != "..."]))
    return steps


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def script_of(steps, settings, folder):
    port, lines = str(free_port()), ["set -e"]
    for number, step in enumerate(steps):
        command = step.command.replace("8000", port)
        if command == "prmflow run":
            command += "".join(f" --set {shlex.quote(f'{key}={value}')}" for key, value in settings.items())
        lines.append(f"{{ {command}\n}} > {shlex.quote(str(folder / f'{number}.log'))} 2>&1")
    return "\n".join([*lines, "wait"])


def run_in_bash(script, cwd):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "no_proxy": "127.0.0.1"}
    shell = subprocess.Popen(["bash", "-c", script], cwd=cwd, env=environment, start_new_session=True)
    try:
        return shell.wait(HANG_SECONDS)
    finally:
        # After a failure the tutorial's server is still running.
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def steps(folder, wide):
    if shutil.which("curl") is None:
        pytest.skip("curl is not installed")
    steps = tutorial_steps()
    (folder / "checkout").mkdir()
    with serving("simulated") as server:
        settings = {
            "policy.model": "simulated",
            "runtime.urls": [server.url],
            "train.backbone": wide,
            "train.precision": "fp32",
            # A tiny backbone can spot the simulated policy's mistakes, but not wrong arithmetic.
            "annotate.mutation.right_solutions": 0,
            "registry.guards.gaming": False,
        }
        status = run_in_bash(script_of(steps, settings, folder), folder / "checkout")
    for number, step in enumerate(steps):
        if (log := folder / f"{number}.log").exists():
            step.printed = log.read_text()
    assert status == 0, "\n".join(f"$ {step.command}\n{step.printed}" for step in steps)
    return steps


def printed_by(steps, words):
    [step] = [step for step in steps if words in step.command]
    return step.printed


def json_in(printed):
    [line] = [line for line in printed.splitlines() if line.startswith("{")]
    return json.loads(line)


def without_figures(line):
    return " ".join(re.sub(r"[-+]?\d+(\.\d+)?(e-\d+)?", "#", line).split())


def test_each_line_that_the_tutorial_shows_is_printed_apart_from_its_figures(steps):
    # What `solve` prints is written by the policy.
    compared = [step for step in steps if step.shown and "prmflow solve" not in step.command]
    assert len(compared) >= 10
    for step in compared:
        printed = [without_figures(line) for line in step.printed.splitlines()]
        assert [line for line in step.shown if without_figures(line) not in printed] == [], step.printed


def test_the_run_leaves_a_report(steps, folder):
    assert "<table>" in (folder / "my-prm/report.html").read_text()


def test_solve_prints_scored_steps_and_an_answer(steps):
    assert re.search(r"^[01]\.\d\d  The answer is (\d+)\.\nAnswer: \1$", printed_by(steps, "solve"), re.MULTILINE)


def test_the_server_gives_the_scores_of_the_command(steps):
    scored, served = json_in(printed_by(steps, "prmflow score")), json_in(printed_by(steps, "/v1/score"))
    assert len(scored["scores"]) == 3
    assert scored["score"] == min(scored["scores"])
    assert served["scores"] == pytest.approx(scored["scores"], abs=1e-5)
    assert served["version"] == 1


def test_the_server_follows_a_promotion_and_a_rollback_restores_the_first_version(steps, folder):
    assert printed_by(steps, "grep") == '"version":2\n'
    registry = f"sqlite:///{folder}/my-prm/mlflow.db"
    champion = MlflowClient(registry, registry).get_model_version_by_alias("prm", "champion")
    assert int(champion.version) == 1
