"""Hostile programs, each aimed at a file, port or variable that the test itself made."""

import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from prmflow.config.data_stages import CodeParams
from prmflow.core.errors import InputError, RunError
from prmflow.domains.code.sandbox import Sandbox

pytestmark = pytest.mark.usefixtures("bubblewrap")

LIMITS = CodeParams(seconds=0.3, memory_mb=128, output_mb=1)
ROOMY = LIMITS.model_copy(update={"seconds": 10})
RIGHT, TESTS = "def double(x):\n    return 2 * x\n", "assert double(2) == 4\n"
MARK = f"started-by-{os.getpid()}"


def marked(limits=ROOMY, kind="bubblewrap"):
    """Its processes, and any that they fork, can be told from those of other test workers by their last argument."""
    sandbox = Sandbox(limits, kind)
    sandbox._command.append(MARK)
    return sandbox


def marked_processes():
    return [each for each in psutil.process_iter(["cmdline"]) if MARK in (each.info["cmdline"] or [])]


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    assert marked_processes() == []


@pytest.mark.parametrize("kind", ["bubblewrap", "limits_only"])
@pytest.mark.parametrize(
    ("program", "cause", "limits"),
    [
        ("while True: pass", "time", LIMITS),
        ("while True:\n    try:\n        while True: pass\n    except BaseException: pass", "time", LIMITS),
        ("hoard = []\nwhile True: hoard.append(bytes(2**24))", "memory", ROOMY),
        ("while True: print('x' * 1000)", "output", ROOMY),
        ("import sys\nsys.exit(0)", "exit", ROOMY),
        ("import os\nprint('passed', flush=True)\nos._exit(0)", "tests", ROOMY),
        ("import os\nos.write(3, b'passed 0.1')\nos._exit(0)", "passed 0.1", ROOMY),
        ("import os\nfor _ in range(3): os.fork()", "PermissionError", ROOMY),
        ("import subprocess, sys\nsubprocess.Popen([sys.executable, '-V'])", "PermissionError", ROOMY),
        ("import ctypes\nctypes.string_at(0)", "tests", ROOMY),
    ],
)
def test_a_right_program_that_misbehaves_fails(program, cause, limits, kind):
    verdict = marked(limits, kind).run(RIGHT + program, TESTS)
    assert not verdict.passed
    assert cause in verdict.reason


def test_a_program_that_sleeps_or_turns_its_timer_off_is_killed():
    programs = ["import time\ntime.sleep(600)", "import signal\nsignal.setitimer(signal.ITIMER_PROF, 0)\nwhile 1: pass"]
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(marked().run, RIGHT + program, TESTS, 0.3) for program in programs]
        while not marked_processes():  # So the check for leftovers can see such processes.
            assert not runs[0].done()
            time.sleep(0.05)
    verdicts = [run.result() for run in runs]
    assert [(each.passed, "time" in each.reason) for each in verdicts] == [(False, True)] * 2


def test_the_users_files_are_out_of_reach(tmp_path):
    (tmp_path / "secret").write_text("mine")
    write, read = f"open({str(tmp_path / 'new')!r}, 'w')", f"open({str(tmp_path / 'secret')!r}).read()"
    assert [marked().run(program, "pass").passed for program in (write, read, "open('../beside', 'w')")] == [False] * 3
    assert [file.name for file in tmp_path.iterdir()] == ["secret"]
    assert all(marked(kind="limits_only").run(program, "pass").passed for program in (write, read))


def test_a_loopback_port_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        program = f"import socket\nsocket.create_connection({server.getsockname()}, timeout=5)"
        assert marked().run(program, "pass").reason.startswith("ConnectionRefusedError")
        with pytest.raises(BlockingIOError):
            server.accept()
        assert marked(kind="limits_only").run(program, "pass").passed


@pytest.mark.parametrize("kind", ["bubblewrap", "limits_only"])
def test_the_environment_is_not_passed_on(monkeypatch, kind):
    monkeypatch.setenv("PLANTED_KEY", "secret")
    assert marked(kind=kind).run("import os", "assert 'PLANTED_KEY' not in os.environ").passed


def test_its_own_folder_is_new_each_time_and_of_limited_size():
    sandbox, program = marked(), "import os\nassert not os.listdir()\nopen('a', 'w').write('x')"
    assert [sandbox.run(program, "assert open('a').read() == 'x'").passed for _ in range(2)] == [True, True]
    assert "No space" in sandbox.run("for n in range(9): open(str(n), 'wb', 0).write(bytes(2**19))", "pass").reason


def test_threads_output_and_named_packages_are_allowed(tmp_path):
    (tmp_path / "mine.py").write_text(RIGHT)
    program = (
        "import os\nfrom concurrent.futures import ThreadPoolExecutor\nfrom mine import double\n"
        "print(ThreadPoolExecutor().submit(double, 1).result(), file=open(os.devnull, 'w'))"
    )
    assert marked(CodeParams(packages=[str(tmp_path)])).run(program, TESTS).passed
    assert (
        not marked(CodeParams(packages=[str(tmp_path)])).run(f"open({str(tmp_path / 'mine.py')!r}, 'w')", "pass").passed
    )
    assert re.match(r"ModuleNotFoundError.*'mine'.*code\.packages", marked().run(program, TESTS).reason)


@pytest.mark.parametrize(
    "tests",
    [
        "if __name__ == '__main__':\n    assert double(2) == 4",
        "from solution import double as f\ndef test_it():\n    assert f(2) == 4",
        "async def test_it(x=2):\n    assert double(x) == 4",
        "class TestIt:\n    def setup_method(self): self.x = 2\n    def test_it(self): assert double(self.x) == 4",
        "import unittest\nclass It(unittest.TestCase):\n    def test_it(self):\n"
        "        self.assertEqual(double(2), 4)\nunittest.main()",
    ],
)
def test_each_style_of_tests_is_run(tests):
    programs = (RIGHT + "if __name__ == '__main__':\n    input()", RIGHT.replace("2 *", "3 *"))
    assert [marked().run(program, tests).passed for program in programs] == [True, False]


def test_without_bubblewrap_it_refuses_unless_told_by_name(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"apt install bubblewrap.*limits_only"):
        Sandbox(ROOMY)
    assert Sandbox(ROOMY, "limits_only").run(RIGHT, TESTS).passed


def test_a_sandbox_that_cannot_start_is_no_verdict(monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RunError, match=r"No permissions.*runtime\.sandbox"):
        Sandbox(ROOMY).run(RIGHT, TESTS)
