"""`prmflow run`, `prmflow sweep` and `prmflow schedule`."""

import asyncio
from collections.abc import Sequence

from filelock import FileLock, Timeout

from prmflow.core.errors import DiskFullError, RunError, is_full
from prmflow.core.progress import note
from prmflow.workspace.folder import Workspace
from prmflow.workspace.prefect_server import choose_server, connect_prefect, require_answer
from prmflow.workspace.preflight import check_models, update_params
from prmflow.workspace.sweep import SweepRow


def comparison(rows: Sequence[SweepRow], keys: Sequence[str]) -> list[str]:
    figures = list(map(_cells, rows))
    shown = [title for title in figures[0] if any(own[title] for own in figures)]
    cells = [[*keys, *shown]]
    cells += [[*row.values.values(), *(own[title] for title in shown)] for row, own in zip(rows, figures, strict=True)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    header, *lines = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
    lines = [f"{line}  failed: {row.error}" if row.error else line for line, row in zip(lines, rows, strict=True)]
    return ["On validation, in percent, with 95% intervals", header, *lines]


def _cells(row: SweepRow) -> dict[str, str]:
    return {
        "problems": "" if row.problems is None else str(row.problems),
        "right over wrong": row.ranking.percent() if row.ranking else "",
        "lead over first row": row.ranking_lead.percent("+") if row.ranking_lead else "",
        "majority": "" if row.majority_vote is None else f"{100 * row.majority_vote:.1f}",
        "weighted vote, gain": row.weighted_vote.gain.percent("+") if row.weighted_vote else "",
        "best of N, gain": row.best_of_n.gain.percent("+") if row.best_of_n else "",
        "first-error F1": row.f1.percent() if row.f1 else "",
        "step AUC": row.step_auc.percent() if row.step_auc else "",
        "outcome AUC": row.outcome_auc.percent() if row.outcome_auc else "",
        "label tokens": "" if row.label_tokens is None else str(row.label_tokens),
        "search, gain": row.search.gain.percent("+") if row.search else "",
        "search tokens": f"{row.search.tokens:.0f}" if row.search else "",
    }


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
    from prmflow.workspace.sweep import read_grid, trials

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


def schedule(cron: str, timezone: str, port: int) -> None:
    workspace = Workspace.current()
    server = choose_server(workspace, port)
    from prmflow.flows.schedule import read_cron, serve

    times = asyncio.run(read_cron(cron, timezone))
    check_models(workspace, workspace.params())
    workspace.state.mkdir(exist_ok=True)
    try:  # A workspace has one deployment. A second command would replace its times, and pause it on leaving.
        lock = FileLock(workspace.state / "schedule.lock").acquire(timeout=0)
    except Timeout:
        raise RunError(f"`prmflow schedule` is already running in {workspace.root}. Stop that one first.") from None
    with lock:
        if server:
            server.start()
            server.wait()
            note(f"Prefect's server and its web page are at {server.url}")
        else:
            require_answer()
        serve(workspace, times, server)
