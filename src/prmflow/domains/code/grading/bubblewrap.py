"""The bubblewrap command: a file system that holds Python alone, and no network."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from prmflow.core.errors import InputError

FOLDER = "/sandbox"
PYTHON = Path(vars(sys)["_base_executable"]).resolve()
"""The interpreter behind any virtual environment, which is not shown to the program."""
PYTHON_LIBRARIES = Path(sys.base_prefix, sys.platlibdir).resolve()
SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")

OPT_OUT = (
    "To run it under limits alone, with your files and network in its reach, set runtime.sandbox "
    "to limits_only (`prmflow grade` takes --sandbox limits_only)."
)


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
