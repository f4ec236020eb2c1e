"""`prmflow init`, and the commands that run a flow."""

import shlex
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from prmflow.config.presets import list_presets
from prmflow.core.errors import DiskFullError, InputError, RunError, is_full
from prmflow.core.progress import note
from prmflow.data.sources import problem_files
from prmflow.pipeline.creation import create_workspace
from prmflow.pipeline.log_settings import are_logs
from prmflow.pipeline.prefect_server import connect_prefect, is_configured
from prmflow.pipeline.preflight import check_models, update_params
from prmflow.pipeline.workspace import Workspace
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


def run(assignments: Sequence[str]) -> None:
    workspace = Workspace.current()
    # Before Prefect starts, so that a mistake is reported at once.
    if is_full(workspace.root):
        raise DiskFullError(workspace.root)
    with workspace.locked():
        update_params(workspace, assignments)
    note(f"Starting the flow in {workspace.root}")
    await_server = connect_prefect(workspace)
    from prmflow.flows.retrain import retrain

    await_server()
    retrain(workspace.root)


def schedule(cron: str, timezone: str, port: int) -> None:
    workspace, first = Workspace.current(), _first_firing(cron, timezone)
    check_models(workspace, workspace.params())
    is_local = not is_configured()
    await_server = connect_prefect(workspace, port)
    from prmflow.flows.schedule import serve

    await_server()
    if is_local:
        note(f"Prefect's server and its web page are at http://127.0.0.1:{port}")
    note(f"Retraining {workspace.root} on `{cron}`, first at {first:%Y-%m-%d %H:%M %Z}. Ctrl-C pauses that.")
    serve(workspace.root, cron, timezone)


def sweep(assignments: Sequence[str]) -> None:
    from prmflow.cli.comparison import comparison  # These load scipy, which the other commands need not wait for.
    from prmflow.pipeline.sweep import read_grid, trials

    workspace = Workspace.current()
    with workspace.locked():
        update_params(workspace)
    grid = read_grid(assignments)
    trials(workspace, grid)  # Refuses a bad combination before Prefect starts.
    await_server = connect_prefect(workspace)
    from prmflow.flows.sweep import sweep as sweep_flow

    await_server()
    rows, run_id = sweep_flow(workspace.root, grid)
    print("\n" + "\n".join(comparison(rows, list(grid))))
    print(f"\nMLflow has this table as comparison.json of the run {run_id}. No model was registered.")
    if any(row.error is not None for row in rows):
        raise RunError("Some combinations failed; the table says why.")


def _first_firing(cron: str, timezone: str) -> datetime:
    try:
        now = datetime.now(ZoneInfo(timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(f"There is no time zone {timezone!r}. Give one such as UTC or Europe/Paris.") from None
    try:
        if len(cron.split()) != 5:
            raise CronSimError("it does not have five fields")
        return next(CronSim(cron, now))
    except (CronSimError, StopIteration) as error:
        raise InputError(
            f"{cron!r} is no cron expression that ever fires ({error}). Mondays at 02:00 are --cron '0 2 * * 1'."
        ) from None
