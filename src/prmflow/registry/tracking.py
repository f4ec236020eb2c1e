"""Logging a run's parameters, inputs, headline and records to MLflow."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_DATASET_CONTEXT

from prmflow.config.params import Params
from prmflow.core.files import count_records, digest, read_json
from prmflow.core.problem import SPLITS
from prmflow.evaluation.figures import AnswerFigures, Figures, flatten
from prmflow.inference.pins import LOCK
from prmflow.pipeline.dvc.repro import STAGES
from prmflow.pipeline.headline import headline
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import Registry
from prmflow.registry.lineage import lineage_tags, locked_hashes, recorded_params, results_hash, source_tags
from prmflow.training.watch import CURVE

RESULTS_TAG, LOGGED_TAG = "prmflow.results", "prmflow.logged"
LONGEST_KEY = 240


def log_run(registry: Registry, workspace: Workspace, params: Params, live: str | None = None, name: str = "") -> str:
    """Returns the id of the run that holds these results. If none does, they go into the `live` run, or a new one."""
    client, results = registry.client, results_hash(workspace, params)
    experiment = registry.experiment()
    for run in client.search_runs([experiment], f"tags.`{RESULTS_TAG}` = '{results}'"):
        if LOGGED_TAG in run.data.tags:
            return str(run.info.run_id)
        client.delete_run(run.info.run_id)  # It was cut short.

    tags = lineage_tags(workspace, params) | {RESULTS_TAG: results}
    if (run_id := live) is None:
        opening = tags | source_tags(workspace, "prmflow")
        run_id = str(client.create_run(experiment, None, opening, name or f"retrain {registry.name}").info.run_id)
    now = round(1000 * time.time())
    client.log_batch(
        run_id,
        params=[Param(_key(name), str(value)) for name, value in flatten(recorded_params(params))],
        metrics=[Metric(name, value, now, step) for name, value, step in _metrics(workspace, params)],
    )
    client.log_inputs(run_id, list(_splits(workspace)))
    client.log_dict(run_id, recorded_params(params), "params.yaml")
    for file in (workspace.root / "dvc.yaml", workspace.lock_file, workspace.root / LOCK, workspace.splits_lock):
        if file.exists():
            client.log_artifact(run_id, str(file))
    client.log_artifacts(run_id, str(workspace.root / "metrics"), "metrics")
    if not live:
        client.set_terminated(run_id)
    client.log_batch(run_id, tags=[RunTag(*tag) for tag in (tags | {LOGGED_TAG: "true"}).items()])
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
    """MLflow takes few kinds of character, and a name may hold a source's or a file's."""
    plain = re.sub(r"[^\w.\- :/]|/(?![\w-])", "_", name)[:LONGEST_KEY]
    return name if plain == name else f"{plain}_{digest(name)[:6]}"


def _metrics(workspace: Workspace, params: Params) -> Iterator[tuple[str, float, int]]:
    yield from ((name, value, 0) for name, value in headline(workspace).items())
    for stage in STAGES:
        if tokens := _tokens(workspace, params, stage):
            yield f"tokens/{stage.replace('@', '_')}", tokens, 0
    if not (workspace.watched / CURVE).exists():  # Otherwise the run has had each point as it came.
        yield from (("train/loss", each["loss"], each["step"]) for each in read_json(workspace.plot("loss"))["points"])


def _tokens(workspace: Workspace, params: Params, stage: str) -> float:
    """Those that its results rest on, whether they were sampled or read now or earlier."""
    if stage in ("evaluate", "search"):
        sets = AnswerFigures.read(workspace.metrics(stage)).values()
        return round(sum(each.problems * search.tokens for each in sets for search in each.searches.values()))
    counts = read_json(workspace.metrics(stage))
    if stage == "train":
        epochs = params.train.epochs if params.train.mode == "fine_tune" else 1
        return float(counts.get("tokens_trained") or epochs * counts.get("tokens_per_epoch", 0))
    return float(counts.get("tokens", 0) + counts.get("judge_tokens", 0))


def _splits(workspace: Workspace) -> Iterator[DatasetInput]:
    """By DVC's hashes of their files. MLflow gets none of their text."""
    hashes = locked_hashes(workspace)
    for split in (*SPLITS, "extra"):
        files = {"problems": workspace.problems(split), "labelled": workspace.imported(split)}
        counts = {kind: count_records(file) for kind, file in files.items()}
        if any(counts.values()):
            paths = [file.relative_to(workspace.root).as_posix() for file in files.values()]
            source = {"uri": paths[0 if counts["problems"] else 1]}
            profile = counts | {
                "num_rows": sum(counts.values()),
                "bytes": sum(f.stat().st_size for f in files.values()),
            }
            own = digest([hashes[path] for path in paths])
            dataset = Dataset(split, own, "local", json.dumps(source), profile=json.dumps(profile))
            yield DatasetInput(dataset, [InputTag(MLFLOW_DATASET_CONTEXT, "training" if split == "train" else "eval")])
