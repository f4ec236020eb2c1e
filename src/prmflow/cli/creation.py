"""`prmflow init`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from prmflow.config.presets import list_presets
from prmflow.data.sources import problem_files
from prmflow.pipeline.creation import create_workspace
from prmflow.pipeline.log_settings import are_logs
from prmflow.report.summary import own_command


def print_presets() -> None:
    for name, description in list_presets().items():
        print(f"{name:<13}{description}")


def init(folder: Path, preset: str | None, data: Sequence[Path]) -> None:
    preset = preset or ("logs" if are_logs([file for path in data for file in problem_files(path)]) else "demo")
    unread = create_workspace(folder, preset, data)
    print(f"Made a workspace from the preset {preset}. Its parameters are in {folder / 'params.yaml'}.", end=" ")
    if unread:
        print("It cannot use its data yet. Fix the file or set the parameter that the warning names, and check with:")
    else:
        print("Next:")
    command = f"data show {shlex.quote(str(unread[0]))}" if unread else "run"
    print(f"  cd {shlex.quote(str(folder))} && {own_command()} {command}")
