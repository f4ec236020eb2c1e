"""`prmflow run` and `prmflow sweep`."""

from collections.abc import Sequence

from prmflow.core.errors import DiskFullError, RunError, is_full
from prmflow.core.progress import note
from prmflow.pipeline.prefect_server import connect_prefect
from prmflow.pipeline.preflight import update_params
from prmflow.pipeline.workspace import Workspace


def run(assignments: Sequence[str]) -> None:
    workspace = Workspace.current()
    # Before Prefect starts, so that a mistake is reported at once.
    if is_full(workspace.root):
        raise DiskFullError(workspace.root)
    # Held to the end, so that no other command's settings get in between these and their run.
    with workspace.locked():
        update_params(workspace, assignments)
        note(f"Starting the flow in {workspace.root}")
        await_server = connect_prefect(workspace)
        from prmflow.flows.retrain import retrain

        await_server()
        retrain(workspace.root)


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
