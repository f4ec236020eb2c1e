"""The MLflow run of a flow: kept up to date while the flow goes on, and given its results at the end."""

import json
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_DATASET_CONTEXT, MLFLOW_RUN_NAME, MLFLOW_RUN_NOTE

from prmflow.config.hub import LOCK
from prmflow.config.params import Params
from prmflow.core.files import count_records, digest, read_json, remove, write_json
from prmflow.core.problem import SPLITS
from prmflow.evaluation.figures import AnswerFigures, Figures, flatten, search_tokens
from prmflow.registry.connection import Registry, open_registry
from prmflow.registry.lineage import lineage_tags, locked_hashes, recorded_params, results_hash, source_tags
from prmflow.training.launch import CURVE
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.folder import Workspace
from prmflow.workspace.results import headline

RESULTS_TAG, LOGGED_TAG, STAGE_TAG = "prmflow.results", "prmflow.logged", "prmflow.stage"
LONGEST_KEY = 240
SECONDS_BETWEEN_UPDATES = 3
RECORD = "run.json"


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
    now = _now()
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
        return search_tokens(AnswerFigures.read(workspace.metrics(stage)).values())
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
            size = sum(file.stat().st_size for file in files.values())
            profile = counts | {"num_rows": sum(counts.values()), "bytes": size}
            own = digest([hashes[path] for path in paths])
            dataset = Dataset(split, own, "local", json.dumps(source), profile=json.dumps(profile))
            yield DatasetInput(dataset, [InputTag(MLFLOW_DATASET_CONTEXT, "training" if split == "train" else "eval")])


class LiveRun:
    """Until `open` has succeeded, it does nothing. The caller holds the workspace's lock."""

    def __init__(self, workspace: Workspace) -> None:
        self.id: str | None = None
        self._workspace, self._name, self._stage = workspace, "", "its checks"
        self._client: MlflowClient | None = None
        self._metrics, self._tags, self._curve_read = list[Metric](), dict[str, str](), 0
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)

    def open(self, registry: Registry) -> None:
        close_abandoned(self._workspace, registry.client)
        self._name = f"retrain {registry.name}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
        tags = source_tags(self._workspace, "prmflow run")
        self.id = registry.client.create_run(registry.experiment(), tags=tags, run_name=self._name).info.run_id
        write_json(self._workspace.watched / RECORD, {"id": self.id, "registry": registry.name})
        self._client = registry.client
        self._sender.start()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._stage, started = name, time.monotonic()
        self._tag({STAGE_TAG: name})
        yield
        seconds = Metric(f"seconds/{name.replace('@', '_')}", round(time.monotonic() - started, 1), _now(), 0)
        with self._lock:
            self._metrics.append(seconds)

    def finish(self, name: str, description: str) -> None:
        self._tag({MLFLOW_RUN_NAME: name, MLFLOW_RUN_NOTE: description, STAGE_TAG: "done"})
        self._end("FINISHED")

    def fail(self, error: BaseException) -> None:
        """The error's text stays out, since it may quote the user's data."""
        status = "FAILED" if isinstance(error, Exception) else "KILLED"
        what = f"{status.lower()} in {self._stage}"
        note = f"The run {what} ({type(error).__name__}). Its log has the cause. The next run goes on from there."
        self._tag({MLFLOW_RUN_NAME: f"{self._name}: {what}", MLFLOW_RUN_NOTE: note})
        self._end(status)

    def discard(self) -> None:
        """For a run that found nothing to do, of which a schedule would otherwise fill the table."""
        client = self._client
        self._end("FINISHED")
        with suppress(Exception):
            if client and self.id:
                client.delete_run(self.id)

    def _tag(self, tags: dict[str, str]) -> None:
        with self._lock:
            self._tags |= tags

    def _end(self, status: str) -> None:
        if not (self._client and self.id):
            return
        self._ended.set()
        self._sender.join()
        with suppress(Exception):  # The record then stays, and the next run closes this one.
            self._send()
            self._client.set_terminated(self.id, status)
            remove(self._workspace.watched)
        self._client = None

    def _keep_sending(self) -> None:
        while not self._ended.wait(SECONDS_BETWEEN_UPDATES):
            with suppress(Exception):  # What was not sent waits for the next try.
                self._send()

    def _send(self) -> None:
        assert self._client is not None
        with self._lock:
            self._metrics += self._new_points()
            metrics, tags = list(self._metrics), dict(self._tags)
        if metrics or tags:
            self._client.log_batch(str(self.id), metrics, tags=[RunTag(*tag) for tag in tags.items()])
        with self._lock:
            del self._metrics[: len(metrics)]
            self._tags = dict(self._tags.items() - tags.items())

    def _new_points(self) -> Iterator[Metric]:
        with suppress(FileNotFoundError), (self._workspace.watched / CURVE).open("rb") as file:
            file.seek(self._curve_read)
            for line in (each for each in file if each.endswith(b"\n")):
                self._curve_read += len(line)
                with suppress(ValueError):  # A rank that was killed may have torn a line.
                    point = json.loads(line)
                    for name, value in point["figures"].items():
                        yield Metric(name, value, round(1000 * point["time"]), point["step"])


def close_abandoned(workspace: Workspace, client: MlflowClient) -> None:
    """A process that is killed outright cannot end its run. That ends when its last sign of life was."""
    with suppress(Exception):  # There is none, or it is in another registry.
        run = client.get_run(read_json(workspace.watched / RECORD)["id"])
        if run.info.status == "RUNNING":
            signs = (workspace.watched / RECORD, workspace.state / "heartbeat")
            last_seen = max(file.stat().st_mtime for file in signs if file.exists())
            stage = run.data.tags.get(STAGE_TAG, "its checks")
            client.update_run(run.info.run_id, name=f"{run.info.run_name}: killed in {stage}")
            client.set_terminated(run.info.run_id, "KILLED", round(1000 * last_seen))
    remove(workspace.watched)


def close_crashed(workspace: Workspace) -> None:
    """For whoever started a run and saw it die."""
    with (
        suppress(Exception),
        workspace.locked(),
        open_registry(workspace, read_json(workspace.watched / RECORD)["registry"]) as registry,
    ):
        close_abandoned(workspace, registry.client)


def _now() -> int:
    return round(1000 * time.time())
