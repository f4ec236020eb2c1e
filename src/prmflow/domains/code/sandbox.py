"""Running an untrusted program against its tests. Each run has a process and a sandbox of its own.

bubblewrap gives it a file system that holds Python alone, and no network. A seccomp filter keeps it to one process, so
that its limits on time and memory are the whole of it.
"""

import errno
import marshal
import os
import platform
import resource
import secrets
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from prmflow.config.data_stages import CodeParams
from prmflow.core.errors import InputError, RunError
from prmflow.domains.code import runner

FOLDER = "/sandbox"
PYTHON = Path(vars(sys)["_base_executable"]).resolve()
"""The interpreter behind any virtual environment, which is not shown to the program."""
PYTHON_LIBRARIES = Path(sys.base_prefix, sys.platlibdir).resolve()
SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")

OPT_OUT = (
    "To run it under limits alone, with your files and network in its reach, set runtime.sandbox "
    "to limits_only (`prmflow grade` takes --sandbox limits_only)."
)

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
    def __init__(self, limits: CodeParams, kind: str = "bubblewrap") -> None:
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


def bubblewrap_command(packages: Sequence[str], folder_bytes: int) -> list[str]:
    """The command prefix that runs a program inside the sandbox."""
    if (bwrap := shutil.which("bwrap")) is None:
        raise InputError(
            "Generated code is run under bubblewrap, which is not installed. Install it with `apt install bubblewrap`, "
            f"`dnf install bubblewrap` or `conda install -c conda-forge bubblewrap`. {OPT_OUT}"
        )
    command = [bwrap, "--unshare-all", "--unshare-uts", "--hostname", "sandbox", "--cap-drop", "ALL", "--new-session"]
    # As process 1 the program is bubblewrap's own child, so nothing is left for another process to reap.
    command += ["--as-pid-1", "--die-with-parent"]
    for path in map(str, (*SYSTEM_LIBRARIES, PYTHON_LIBRARIES, PYTHON, *packages)):
        command += ["--ro-bind-try", path, path]
    # Before 0.7 a folder's size cannot be limited, so there the program gets one that it cannot write to.
    if "--size" in subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout:
        command += ["--size", str(folder_bytes), "--tmpfs", FOLDER]
    # No real device is shown: a program started by root would own it.
    command += ["--dir", FOLDER, "--symlink", f"{FOLDER}/.null", "/dev/null"]
    return [*command, "--remount-ro", "/", "--chdir", FOLDER]


# For each architecture: its seccomp id, the number of clone, and the numbers of the refused calls (fork, vfork,
# unshare, shmget, msgget, and the three that reach the user's keyring).
PROCESSORS = {
    "x86_64": (0xC000003E, 56, (57, 58, 272, 29, 68, 248, 249, 250)),
    "aarch64": (0xC00000B7, 220, (97, 194, 186, 217, 218, 219)),
}
IO_URING_SETUP, CLONE3, X32_CALLS, CLONE_THREAD = 425, 435, 0x40000000, 0x10000
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
NUMBER, PROCESSOR, FIRST_ARGUMENT = 0, 4, 16
ALLOW, FAIL_WITH = 0x7FFF0000, 0x50000


def syscall_filter() -> bytes:
    """RLIMIT_NPROC would not do: it spares root, and memory that the kernel holds for a process has no limit."""
    if sys.platform != "linux" or platform.machine() not in PROCESSORS:
        raise InputError(f"Generated code is run only on Linux, on {' or '.join(PROCESSORS)}. Use such a machine.")
    mark, clone, refused = PROCESSORS[platform.machine()]
    refuse, allow = (RETURN, 0, 0, FAIL_WITH | errno.EPERM), (RETURN, 0, 0, ALLOW)
    # An instruction is an operation, how many to skip if its test holds, how many if not, and an operand.
    program = [(LOAD, 0, 0, PROCESSOR), (IF_EQUAL, 1, 0, mark), refuse]
    program += [(LOAD, 0, 0, NUMBER), (IF_ANY_BIT, 0, 1, X32_CALLS), refuse]
    for number in (*refused, IO_URING_SETUP):
        program += [(IF_EQUAL, 0, 1, number), refuse]
    # A filter cannot read clone3's flags. Told that there is no such call, libc starts its threads with clone.
    program += [(IF_EQUAL, 0, 1, CLONE3), (RETURN, 0, 0, FAIL_WITH | errno.ENOSYS)]
    program += [(IF_EQUAL, 0, 3, clone), (LOAD, 0, 0, FIRST_ARGUMENT), (IF_ANY_BIT, 1, 0, CLONE_THREAD), refuse, allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
