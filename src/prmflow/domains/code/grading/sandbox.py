"""Running an untrusted program against its tests. Each run has a process and a sandbox of its own."""

import marshal
import os
import resource
import secrets
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from prmflow.config.code import Code
from prmflow.core.errors import InputError, RunError
from prmflow.domains.code.grading import runner
from prmflow.domains.code.grading.bubblewrap import FOLDER, OPT_OUT, PYTHON, PYTHON_LIBRARIES, bubblewrap_command
from prmflow.domains.code.grading.syscalls import syscall_filter

MEBIBYTE = 2**20
THREADS = 64
KILLED = (-9, 128 + 9)
"""The status of a killed process, and of bubblewrap after its child was."""
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1

# One program per core, so that none hits the wall-clock limit just by waiting for the CPU.
_cores = threading.BoundedSemaphore(CORES)


@dataclass(frozen=True)
class Verdict:
    passed: bool
    reason: str = ""
    """Why the program failed."""
    seconds: float = 0.0
    """The CPU time that a passing program took."""


class Sandbox:
    def __init__(self, limits: Code, kind: str = "bubblewrap") -> None:
        """Refuses if there is no bubblewrap, unless `kind` is `limits_only`."""
        self._limits, self._filter, self._is_confined = limits, syscall_filter(), kind != "limits_only"
        packages = [str(limits.path(str(Path(folder).expanduser())).resolve()) for folder in limits.packages]
        if missing := [folder for folder in packages if not Path(folder).is_dir()]:
            raise InputError(f"{missing[0]} is not a folder. Fix code.packages, or fill it by `pip install --target`.")
        self._command = bubblewrap_command(packages, limits.output_mb * MEBIBYTE) if self._is_confined else []
        self._command += [str(PYTHON), "-S", "-B", "-X", "utf8", "-c", Path(runner.__file__).read_text("utf-8")]
        self._environment = {
            "PYTHONHASHSEED": "0",
            "PYTHONPATH": os.pathsep.join(packages),
            "OMP_NUM_THREADS": "1",
            "MALLOC_ARENA_MAX": "1",  # Otherwise each thread reserves 64 MiB of the memory limit.
            # With no /proc, the loader cannot tell where Python lies.
            "LD_ORIGIN_PATH": str(PYTHON.parent),
            "LD_LIBRARY_PATH": str(PYTHON_LIBRARIES),
        }

    def run(self, program: str, tests: str, seconds: float | None = None) -> Verdict:
        """Blocks until done. A program passes only if the runner returns a secret token after the last test."""
        limits, token = self._limits, secrets.token_hex(16)
        seconds, sizes = seconds or limits.seconds, (limits.memory_mb * MEBIBYTE, limits.output_mb * MEBIBYTE)
        # Outside a namespace of its own, the count would be of all the user's threads.
        threads = THREADS if self._is_confined else resource.getrlimit(resource.RLIMIT_NPROC)[0]
        with _cores:
            job = marshal.dumps((program, tests, token, seconds, *sizes, threads, self._filter))
            report, status = self._execute(job, 2 * seconds + 3)
        word, _, rest = report.partition(" ")
        if word == token:
            return Verdict(True, seconds=float(rest))
        silence = "ran past its time limit" if status in KILLED else "ended before its tests were through"
        return Verdict(False, report or silence)

    def _execute(self, job: bytes, wall_seconds: float) -> tuple[str, int]:
        with ExitStack() as stack:
            output = stack.enter_context(tempfile.TemporaryFile())
            folder = FOLDER if self._is_confined else stack.enter_context(tempfile.TemporaryDirectory())
            process = subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd="/" if self._is_confined else folder,
                env=self._environment | {"HOME": folder, "TMPDIR": folder},
                start_new_session=True,
            )
            assert process.stdin is not None
            assert process.stdout is not None
            stack.enter_context(process)
            stack.callback(_kill, process)
            # A wall-clock limit, since a program that sleeps uses no CPU time.
            alarm = threading.Timer(wall_seconds, _kill, [process])
            stack.callback(alarm.cancel)
            alarm.start()
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(job)
            status = process.wait()
            # Read only now, so that no more than a pipe's worth of it can ever reach this process.
            report = process.stdout.read(len(runner.STARTED) + runner.LONGEST_REASON).decode(errors="replace")
            if not report.startswith(runner.STARTED):
                output.seek(0)
                raise self._failure(output.read().decode(errors="replace").strip()[-500:] or f"status {status}")
            return report.removeprefix(runner.STARTED), status

    def _failure(self, cause: str) -> RunError:
        """The error for a sandbox that did not start, which must never be mistaken for a failing program."""
        if not cause.startswith("bwrap:"):
            return RunError(f"Python did not start in the sandbox ({cause}). Check the limits under `code`.")
        return RunError(
            f"bubblewrap cannot make its sandbox here ({cause}). It needs user namespaces, which containers and "
            f"AppArmor often forbid: allow them, or run outside the container. {OPT_OUT}"
        )


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kills the program and not bubblewrap, which then reaps it and ends."""
    if process.returncode is None:
        with suppress(psutil.NoSuchProcess):
            started = psutil.Process(process.pid)
            for member in started.children() or [started]:
                member.kill()
