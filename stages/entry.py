"""The entry point of every stage: loads and checks the parameters, reports errors, and records the time."""

import asyncio
import inspect
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from prmflow.config.hub import start_lock
from prmflow.config.params import Algorithms
from prmflow.config.section import PARENTS
from prmflow.core.errors import InputError, exit_on_error
from prmflow.core.files import write_json
from prmflow.core.processes import clean_up_on_sigterm, collect_garbage_rarely
from prmflow.core.progress import note
from prmflow.workspace.dvc.dependencies import declare_dependencies
from prmflow.workspace.folder import Workspace
from prmflow.workspace.migration import WEIGHTS
from prmflow.workspace.needs import refuse_conflicts
from prmflow.workspace.preflight import check_data


def run_stage(stage: Callable[..., object]) -> None:
    """Calls `stage(workspace, params, *command_line_arguments)` in the folder where DVC started it."""
    clean_up_on_sigterm()
    collect_garbage_rarely()
    with exit_on_error(), ExitStack() as ending:
        # After Ctrl-C, Python may still wait for a model's thread. SIGTERM must end that wait without a traceback.
        ending.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        # `dvc exp run --temp` works in a copy, and names the original in DVC_ROOT.
        is_experiment = "DVC_EXP_BASELINE_REV" in os.environ
        workspace = Workspace(Path.cwd(), Path(os.environ.get("DVC_ROOT", ".")) if is_experiment else None)
        if workspace.home != workspace.root and not os.path.lexists(parents := workspace.root / PARENTS):
            workspace.state.mkdir(exist_ok=True)
            parents.symlink_to(workspace.home / PARENTS)
        params = refuse_conflicts(workspace.params())
        if params.algorithms != Algorithms():
            raise InputError(
                "params.yaml is from another release of prmflow. Run `prmflow run`, or set its `algorithms` to "
                f"{Algorithms().model_dump()}."
            )
        was_current = WEIGHTS in (workspace.root / "dvc.yaml").read_text(encoding="utf-8")
        if declare_dependencies(workspace, params):  # Under plain DVC, which has read the file by now.
            if not was_current:
                raise InputError("dvc.yaml was from an earlier release, and is now up to date. Run this again.")
            note("dvc.yaml now lists more of what the stages read, so DVC may run them once more.")
        start_lock(workspace.root)
        if stage.__name__ != "prepare":
            check_data(workspace, params)
        started = time.monotonic()
        result = stage(workspace, params, *sys.argv[1:])
        if inspect.iscoroutine(result):
            asyncio.run(result)
        name = "@".join([stage.__name__, *sys.argv[1:]])
        write_json(workspace.timing(name), {"seconds": time.monotonic() - started})
