"""The sweep flow: a grid of runs that share what they can, and one table that compares them."""

from pathlib import Path

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from prmflow.config.document import write_document
from prmflow.errors import RunError
from prmflow.files import Record, read_json
from prmflow.progress import note
from prmflow.registry.connection import open_registry
from prmflow.registry.tracking import log_comparison, log_run
from prmflow.workspace import pipeline
from prmflow.workspace.grid import Grid, Trial, side_workspace, trials
from prmflow.workspace.layout import Workspace
from prmflow.workspace.recovery import recover


@task(cache_policy=NO_CACHE)
def run_trial(workspace: Workspace, side: Workspace, trial: Trial) -> Record:
    write_document(side.params_file, trial.document)
    pipeline.reproduce(side, *pipeline.STAGES)
    with open_registry(workspace, trial.params.registry.name) as registry:
        return _figures(side) | {"run_id": log_run(registry, side, trial.params)}


@flow(name="prmflow-sweep")
def sweep(root: Path, grid: Grid) -> tuple[list[Record], str]:
    """Returns the table's rows, and the MLflow run that holds it. A trial that fails does not end the others."""
    workspace, rows = Workspace(root), []
    with workspace.locked(), side_workspace(workspace) as side:
        recover(workspace)
        for trial in trials(workspace, grid):
            note("sweep: " + ", ".join(f"{key}={value}" for key, value in trial.values.items()))
            try:
                rows.append(trial.values | run_trial(workspace, side, trial))
            except RunError as error:
                rows.append(trial.values | {"error": str(error)})
        with open_registry(workspace, workspace.params().registry.name) as registry:
            return rows, log_comparison(registry, grid, rows)


def _figures(workspace: Workspace) -> Record:
    """From validation alone."""
    reranking, steps, search = (
        read_json(workspace.metrics(name)).get("validation", {}) for name in ("evaluate", "steps", "search")
    )
    row = {name: value for name, value in (steps | reranking).items() if name.startswith(("problems", "ranking", "f1"))}
    row["majority_vote"] = reranking["majority_vote"]["accuracy"]
    row["label_tokens"] = sum(read_json(workspace.metrics(name))["tokens"] for name in ("generate-train", "annotate"))
    methods = {name: reranking[name] for name in ("weighted_vote", "best_of_n")}
    methods["search"] = next((own for name, own in search.items() if name.endswith("_search")), {})
    return row | {f"{method}_{name}": value for method, own in methods.items() for name, value in own.items()}
