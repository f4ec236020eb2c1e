"""The MLflow run of a flow, from its start to its end. MLflow's failures here never fail the flow."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from mlflow import MlflowClient
from mlflow.entities import Metric, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_RUN_NAME, MLFLOW_RUN_NOTE

from prmflow.core.files import read_json, remove, write_json
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import Registry, open_registry
from prmflow.registry.lineage import source_tags
from prmflow.training.watch import CURVE

SECONDS_BETWEEN_UPDATES = 3
STAGE_TAG = "prmflow.stage"
RECORD = "run.json"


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
