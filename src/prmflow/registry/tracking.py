"""Logging a run's params, curves and metrics to MLflow."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence

from mlflow.entities import Metric, Param

from prmflow.config.params import Params
from prmflow.core.files import digest, read_json
from prmflow.evaluation.figures import FIGURES_FORMAT, Figures, flatten
from prmflow.inference.pins import LOCK
from prmflow.pipeline.dvc.repro import STAGES
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import Registry
from prmflow.registry.lineage import lineage_tags, recorded_params, results_hash

RESULTS_TAG, LOGGED_TAG = "prmflow.results", "prmflow.logged"
LONGEST_KEY = 240


def log_run(registry: Registry, workspace: Workspace, params: Params) -> str:
    """Returns the id of the run that holds these results, and makes one only if there is none."""
    client, results = registry.client, results_hash(workspace, params)
    experiment = registry.experiment()
    for run in client.search_runs([experiment], f"tags.`{RESULTS_TAG}` = '{results}'"):
        if LOGGED_TAG in run.data.tags:
            if run.info.status != "FINISHED":
                client.set_terminated(run.info.run_id)
            return str(run.info.run_id)
        client.delete_run(run.info.run_id)  # It was cut short.

    tags = lineage_tags(workspace, params) | {RESULTS_TAG: results}
    run_id: str = client.create_run(experiment, tags=tags).info.run_id
    now = round(1000 * time.time())
    client.log_batch(
        run_id,
        params=[Param(_key(name), str(value)) for name, value in flatten(recorded_params(params))],
        metrics=[Metric(_key(name), value, now, step) for name, value, step in _metrics(workspace)],
    )
    client.log_dict(run_id, recorded_params(params), "params.yaml")
    for file in (workspace.root / "dvc.yaml", workspace.lock_file, workspace.root / LOCK, workspace.splits_lock):
        if file.exists():
            client.log_artifact(run_id, str(file))
    client.log_artifacts(run_id, str(workspace.root / "metrics"), "metrics")
    client.set_tag(run_id, LOGGED_TAG, "true")
    client.set_terminated(run_id)
    return run_id


def log_comparison(registry: Registry, grid: Mapping[str, object], figures: Sequence[Figures]) -> str:
    """A run for a whole sweep, with its table. Each row names the run of its own results."""
    rows = [dict(flatten(each.to_record(), "_")) for each in figures]
    client, columns = registry.client, dict.fromkeys(name for row in rows for name in row)
    run_id: str = client.create_run(registry.experiment(), run_name=f"sweep of {', '.join(grid)}").info.run_id
    client.log_batch(run_id, params=[Param(name, str(values)) for name, values in grid.items()])
    client.log_table(run_id, {name: [row.get(name) for row in rows] for name in columns}, "comparison.json")
    client.set_terminated(run_id)
    return run_id


def _key(name: str) -> str:
    """MLflow takes few kinds of character, and a name may hold a source's, a slice's or a file's."""
    plain = re.sub(r"[^\w.\- :/]|/(?![\w-])", "_", name)[:LONGEST_KEY]
    return name if plain == name else f"{plain}_{digest(name)[:6]}"


def _metrics(workspace: Workspace) -> Iterator[tuple[str, float, int]]:
    for stage in (*(name.replace("@", "-") for name in STAGES), "steps", "robustness"):
        figures = flatten({stage: read_json(workspace.metrics(stage), FIGURES_FORMAT)})
        yield from ((name, value, 0) for name, value in figures if not isinstance(value, str))  # A slice has a name.
    for point in read_json(workspace.plot("loss"))["points"]:
        yield "train.loss", point["loss"], point["step"]
    for split in ("validation", "test"):
        for point in read_json(workspace.plot(split))["points"]:
            yield from ((f"by_samples.{split}.{name}", value, point["samples"]) for name, value in point.items())
