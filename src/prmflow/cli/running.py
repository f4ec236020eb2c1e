"""The commands that make and run a workspace: `prmflow init`, `run`, `sweep`, `schedule` and `report`."""

import asyncio
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from prmflow.config.data_stages import Limits
from prmflow.config.document import list_presets
from prmflow.config.params import Params
from prmflow.core.errors import DiskFullError, InputError, RunError, is_full
from prmflow.core.problem import count_logged
from prmflow.core.processes import own_command
from prmflow.core.progress import counted, listed, note
from prmflow.core.tree import OUTCOME
from prmflow.data.splits import Splits
from prmflow.evaluation.tables import Table, signed
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.dvc.repro import stale_stages
from prmflow.workspace.folder import Workspace
from prmflow.workspace.needs import needs_policy
from prmflow.workspace.prefect_server import choose_server, connect_prefect, require_answer
from prmflow.workspace.preflight import check_models, update_params, warn_if_validation_is_small
from prmflow.workspace.sizing import Survey, questions_in, tokens_for
from prmflow.workspace.sweep import SweepRow, read_grid, trials


def print_presets() -> None:
    for name, description in list_presets().items():
        print(f"{name:<13}{description}")


def init(folder: Path, preset: str | None, data: Sequence[Path], assignments: Sequence[str]) -> None:
    created = create_workspace(folder, preset, data, assignments)
    made = f"Made a workspace from the preset {created.preset}. Its parameters are in {folder / 'params.yaml'}."
    command = "run"
    if created.unread:
        command = f"data show {shlex.quote(str(created.unread[0]))}"
        print(made, "It cannot use its data yet. Fix the file or set the parameter that the warning names, then check:")
    elif created.survey:
        print(made)
        _print_first_run(Workspace(folder), created.survey, preset)
        print("Next:")
    else:
        print(made, "Next:")
    print(f"  cd {shlex.quote(str(folder))} && {own_command()} {command}")


def _print_first_run(workspace: Workspace, survey: Survey, chosen: str | None) -> None:
    from prmflow.workspace.estimate import duration, first_run_seconds

    params = workspace.params()
    try:
        splits, whole = survey.splits(params.prepare), survey.splits(params.prepare, limit=Limits())
    except InputError as error:
        note(f"warning: {error}")
        return
    lines = [*_data_lines(survey, splits, whole), *_model_lines(survey, params)]
    with suppress(InputError):  # A GPU that torch cannot use.
        time = f"roughly {duration(first_run_seconds(workspace, params, splits))} on this machine, plus downloads"
        if whole is not splits:
            time += f"; {duration(first_run_seconds(workspace, params, whole))} with no limit"
        lines.append(("time", time))
    print("\n".join(f"  {name:<12}{line}" for name, line in lines))

    if limits := ", ".join(f"{name} {limit}" for name, limit in params.prepare.limit if limit):
        why = "the preset's, and is not sized to your data as it is without --preset" if chosen else "to save time"
        print(f"prepare.limit ({limits}) is {why}.")
        print("It also holds for data that you add later. To use all of a split, set its limit to null.")
    else:
        print("Data that you add later is used too. For a shorter run, set prepare.limit.train.")
    print(f"`{own_command()} doctor --set KEY=VALUE` changes a parameter, and estimates the time again.")
    warn_if_validation_is_small(len(splits.problems["validation"]), splits.labelled["validation"], params)


def _data_lines(survey: Survey, splits: Splits, whole: Splits) -> Iterator[tuple[str, str]]:
    for name, trees in splits.labelled.items():
        if not (used := questions_in(splits, name)):
            continue
        steps = sum(label.source != OUTCOME for tree in trees for label in tree.labels)
        held = listed({"logs": sum(len(tree.logs) for tree in trees), "labelled steps": steps})
        line = counted(used, "problems") + (f", with {held}" if held else "")
        left_out = questions_in(whole, name) - used
        yield name, f"{line}; prepare.limit leaves out {left_out} more" if left_out > 0 else line
    collection = survey.collection
    counts = {"duplicates": collection.duplicates, **whole.left_out, "unusable_rows": len(collection.skipped)}
    if unused := listed(counts | {"logged solutions (see generate.logged)": count_logged(collection.problems)}):
        yield "not used", unused


def _model_lines(survey: Survey, params: Params) -> Iterator[tuple[str, str]]:
    policy, train, longest = params.policy, params.train, tokens_for(survey.labelled_lengths, 1)
    if needs_policy(params):
        yield "policy", f"{policy.model}, with up to {policy.max_tokens} tokens a sample (policy.max_tokens)"
    mode = "frozen" if train.mode == "frozen" else "fine-tuned"
    cut = ", which some of your solutions may exceed" if longest > train.max_length else ""
    yield "backbone", f"{train.backbone}, {mode}, reading up to {train.max_length} tokens (train.max_length){cut}"


def run(assignments: Sequence[str]) -> None:
    workspace = Workspace.current()
    if is_full(workspace.root):
        raise DiskFullError(workspace.root)
    # Held to the end, so that no other command's settings get in between these and their run.
    with workspace.locked():
        await_server = connect_prefect(workspace)
        params = update_params(workspace, assignments)  # Before the wait for Prefect, so a mistake is reported at once.
        note(f"Starting the flow in {workspace.root}")
        from prmflow.flows.retrain import retrain
        from prmflow.registry.connection import open_registry

        # MLflow's tables are made, and its store imported, while Prefect's server starts. The flow reports a failure.
        with suppress(RunError, OSError), open_registry(workspace, params.registry.name):
            pass
        await_server()
        try:
            retrain(workspace.root)
        except KeyboardInterrupt:
            note(f"Stopped. Finished work is kept, and `{own_command()} run` goes on from there.")
            raise


def sweep(assignments: Sequence[str]) -> None:
    workspace = Workspace.current()
    with workspace.locked():
        update_params(workspace)
    grid = read_grid(assignments)
    trials(workspace, grid)  # Refuses a bad combination before Prefect starts.
    await_server = connect_prefect(workspace)
    from prmflow.flows.sweep import sweep as sweep_flow

    await_server()
    rows, run_id = sweep_flow(workspace.root, grid)
    print(f"\nOn validation, in percent, with 95% intervals\n{_sweep_table(rows, list(grid)).text()}")
    print(f"\nMLflow has this table as comparison.json of the run {run_id}. No model was registered.")
    if any(row.error is not None for row in rows):
        raise RunError("Some combinations failed; the table says why.")


def _sweep_table(rows: Sequence[SweepRow], keys: Sequence[str]) -> Table:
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
