import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from prmflow.core.fork_server import FOLDER_VARIABLE, fork_server, python_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the server is for Linux")

REPORT = """
import atexit, json, os, sys
log = open("log", "w")
log.write("never closed")
atexit.register(print, "the end", file=sys.stderr)
seen = {"loaded": "wave" in sys.modules, "prmflow": "prmflow.core" in sys.modules, "arguments": sys.argv[1:]}
print(json.dumps(seen | {"input": sys.stdin.read(), "value": os.environ["VALUE"]}))
sys.exit(int(sys.argv[1]))
"""
WAIT = """
import os, subprocess, time
print(os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
time.sleep(600)
"""


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def server(tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    (tmp_path / "wait.py").write_text(WAIT)
    with fork_server(["wave"]):
        until(lambda: any(Path(os.environ[FOLDER_VARIABLE]).iterdir()))
        yield


def report(folder, *arguments, **variables):
    options = {"cwd": folder, "env": os.environ | {"VALUE": "own"} | variables, "input": "given", "text": True}
    return subprocess.run(python_command(*arguments), capture_output=True, **options)


@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize("start", [("-m", "report"), ("-P", "report.py")])
def test_a_fork_does_what_the_process_would_have_done(server, tmp_path, start, status):
    result = report(tmp_path, *start, str(status), "two words")
    assert json.loads(result.stdout) == {
        "loaded": True,
        "prmflow": start[0] == "-m",
        "arguments": [str(status), "two words"],
        "input": "given",
        "value": "own",
    }
    assert (result.returncode, result.stderr, (tmp_path / "log").read_text()) == (status, "the end\n", "never closed")


@pytest.mark.parametrize("variables", [{"OMP_NUM_THREADS": "7"}, {FOLDER_VARIABLE: "gone"}])
def test_a_process_that_no_fork_can_stand_for_runs_itself(server, tmp_path, variables):
    result = report(tmp_path, "-m", "report", "0", **variables)
    assert (result.returncode, json.loads(result.stdout)["loaded"]) == (0, False)


@pytest.mark.parametrize(("victim", "stop"), [(0, signal.SIGTERM), (0, signal.SIGKILL), (1, signal.SIGKILL)])
def test_the_process_and_its_fork_end_together_and_leave_nothing(server, tmp_path, victim, stop):
    with subprocess.Popen(python_command("-m", "wait"), cwd=tmp_path, stdout=subprocess.PIPE) as caller:
        pids = [caller.pid, *map(int, caller.stdout.readline().split())]
        assert len(set(pids)) == 3
        os.kill(pids[victim], stop)
        assert caller.wait(60) in (128 + stop, -stop)
    until(lambda: not any(map(psutil.pid_exists, pids)))
