"""`prmflow run`, `sweep`, `schedule`, `report` and `solve`."""

import asyncio
from collections.abc import Sequence
from itertools import zip_longest

from filelock import FileLock, Timeout

from prmflow.config.params import Params
from prmflow.core.errors import DiskFullError, InputError, RunError, is_full
from prmflow.core.progress import note
from prmflow.core.steps import strip_blank_lines
from prmflow.domains.domain import get_domain
from prmflow.evaluation.tables import Table, signed
from prmflow.registry.choice import ModelChoice
from prmflow.search.explorer import Candidate
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.dvc.repro import stale_stages
from prmflow.workspace.folder import Workspace, params_of
from prmflow.workspace.models import solve_question
from prmflow.workspace.needs import refuse_conflicts
from prmflow.workspace.prefect_server import choose_server, connect_prefect, require_answer
from prmflow.workspace.preflight import check_models, update_params
from prmflow.workspace.sweep import SweepRow


def sweep_table(rows: Sequence[SweepRow], keys: Sequence[str]) -> Table:
    figures = list(map(_cells, rows))
    shown = [title for title in figures[0] if any(own[title] not in (None, "") for own in figures)]
    table = Table(*keys, *shown)
    for row, own in zip(rows, figures, strict=True):
        table.add(*row.values.values(), *(own[title] for title in shown))
        if row.error:
            table.heading(f"    failed: {row.error}")
    return table


def _cells(row: SweepRow) -> dict[str, object]:
    return {
        "problems": row.problems,
        "right over wrong": row.ranking,
        "lead over first row": signed(row.ranking_lead),
        "majority": row.majority_vote,
        "weighted vote, gain": row.weighted_vote and signed(row.weighted_vote.gain),
        "best of N, gain": row.best_of_n and signed(row.best_of_n.gain),
        "first-error F1": row.f1,
        "step AUC": row.step_auc,
        "outcome AUC": row.outcome_auc,
        "label tokens": row.label_tokens,
        "search, gain": row.search and signed(row.search.gain),
        "search tokens": row.search and round(row.search.tokens),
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
    print(f"\nOn validation, in percent, with 95% intervals\n{sweep_table(rows, list(grid)).text()}")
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


def report() -> None:
    from prmflow.pages.report.page import write_report  # The other commands need not wait for matplotlib.
    from prmflow.pages.report.summary import read_status
    from prmflow.registry.connection import open_registry

    workspace = Workspace.current()
    params = workspace.params()
    with workspace.locked():
        needed = [*map(workspace.metrics, STAGES), workspace.model, workspace.calibration]
        if missing := next((file for file in needed if not file.exists()), None):
            raise InputError(
                f"There is no whole run to report on: {missing} is missing. Make one with `prmflow run`, or fetch it "
                "with `dvc pull`."
            )
        with open_registry(workspace, params.registry.name) as registry:
            status = read_status(registry, workspace)
        write_report(workspace, status, stale := stale_stages(workspace))
    note(f"{status.headline}. {status.reason}")
    if stale:
        note(f"warning: these results are out of date from {stale[0]} on. `prmflow run` renews them.")
    print(workspace.report)


def solve(question: str, choice: ModelChoice) -> None:
    if not question.strip():
        raise InputError("The question is empty. Give it in quotes, as one argument.")
    params = refuse_conflicts(params_of(choice.workspace))
    if (best := asyncio.run(_solve(question.strip(), choice, params))) is None:
        raise RunError("The policy wrote no usable step. Raise policy.max_tokens or search.candidates.")
    scores = [f"{each:.2f}" for each in best.scored.scores[: len(best.steps) - best.unread]]
    for step, step_score in zip_longest(best.steps, scores, fillvalue="   -"):
        print(f"{step_score}  {strip_blank_lines(step)}".replace("\n", "\n      "))
    if best.unread:
        note("warning: this solution is longer than the reward model's context, so its ending was not checked.")
    if not best.answer:
        print("No answer within the limits under `search` in params.yaml.")
    elif not get_domain(params).is_preformatted:
        print(f"Answer: {best.answer}")


async def _solve(question: str, choice: ModelChoice, params: Params) -> Candidate | None:
    async with choice.open_backend(incremental=True) as backend:
        note(f"Searching with the policy {params.policy.model}")
        return await solve_question(question, backend, params)
