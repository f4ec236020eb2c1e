"""The sweep flow: a grid of runs that share what they can, and one table that compares them."""

from functools import cache, partial
from pathlib import Path

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from prmflow.core.errors import RunError
from prmflow.core.progress import note
from prmflow.registry.connection import open_registry
from prmflow.registry.parents import current_parent
from prmflow.registry.registration import check_registry
from prmflow.registry.tracking import log_comparison, log_run
from prmflow.workspace.dvc.repro import forking_stages, recover
from prmflow.workspace.folder import Workspace
from prmflow.workspace.parents import parent_lines
from prmflow.workspace.sweep import Grid, SweepRow, Trial, TrialOutcomes, run_trial, side_workspace, trials


def _title(trial: Trial) -> str:
    return "sweep: " + ", ".join(f"{key}={value}" for key, value in trial.values.items())


@task(cache_policy=NO_CACHE)
def logged_trial(workspace: Workspace, side: Workspace, trial: Trial) -> tuple[SweepRow, TrialOutcomes]:
    row, outcomes = run_trial(side, trial)
    for line in parent_lines(side, trial.params):
        note(line)
    with open_registry(workspace, trial.params.registry.name) as registry:
        row.run_id = log_run(registry, side, trial.params, name=_title(trial))
    return row, outcomes


@flow(name="prmflow-sweep")
def sweep(root: Path, grid: Grid) -> tuple[list[SweepRow], str]:
    """Returns the table's rows, and the MLflow run that holds it. A trial that fails does not end the others."""
    workspace, rows, first = Workspace(root), list[SweepRow](), None
    with workspace.locked(), side_workspace(workspace) as side, forking_stages():
        recover(workspace)
        check_registry(workspace, workspace.params().registry.name)
        for trial in trials(workspace, grid, cache(partial(current_parent, workspace))):
            note(_title(trial))
            try:
                row, outcomes = logged_trial(workspace, side, trial)
            except RunError as error:
                rows.append(SweepRow(values=trial.values, error=str(error)))
            else:
                if first:
                    row.compare(outcomes, first)
                rows.append(row)
                first = first or outcomes
        with open_registry(workspace, workspace.params().registry.name) as registry:
            return rows, log_comparison(registry, grid, rows)
