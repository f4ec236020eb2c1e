"""Running prmflow and DVC as a user would."""

import subprocess
import sys
from contextlib import chdir

from typer.testing import CliRunner

from prmflow.cli.app import app
from prmflow.core.processes import child_environment


def run_module(module, *arguments, cwd, status=0, env=None):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def prmflow(*arguments, cwd, status=0):
    return run_module("prmflow", *arguments, cwd=cwd, status=status)


def in_process(*arguments, cwd):
    """A command's standard output, without the seconds that a new process spends on importing torch or MLflow."""
    with chdir(cwd):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def dvc(*arguments, cwd, status=0):
    return run_module("dvc", *arguments, cwd=cwd, status=status, env=child_environment())


def set_options(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
