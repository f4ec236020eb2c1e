import json
import shutil

import pytest
from mlflow.exceptions import MlflowException

from prmflow.core.errors import InputError
from prmflow.registry import tracking
from prmflow.registry.connection import open_registry
from prmflow.registry.tracking import LiveRun
from prmflow.workspace.folder import Workspace
from support.waiting import wait_for


@pytest.fixture
def watched(first_run, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "SECONDS_BETWEEN_UPDATES", 0.02)
    shutil.copy(first_run.snapshot / "mlflow.db", tmp_path)  # Quicker than making its tables.
    live = LiveRun(workspace := Workspace(tmp_path))
    with open_registry(workspace, "prm") as registry:
        live.open(registry)
    yield live, registry.client, workspace.watched / "curve.jsonl"
    live.discard()


@pytest.mark.parametrize(("error", "status"), [(InputError("Ann's secret"), "FAILED"), (KeyboardInterrupt(), "KILLED")])
def test_a_run_ends_as_its_flow_does_and_gets_none_of_the_errors_text(watched, error, status):
    live, client, _ = watched
    with pytest.raises(type(error)), live.stage("annotate"):
        raise error
    live.fail(error)
    run = client.get_run(live.id)
    assert (run.info.status, "annotate" in run.info.run_name, "secret" in str(run)) == (status, True, False)


def test_whole_points_arrive_once_while_the_run_goes_on_even_across_an_outage(watched, monkeypatch):
    live, client, curve = watched
    first, second = (json.dumps({"step": n, "time": 100 + n, "figures": {"train/loss": 1 / n}}) + "\n" for n in (1, 2))
    failures = []

    def fail(*_, **__):
        failures.append(1)
        raise MlflowException("down")

    def points():
        return [(each.step, each.timestamp, each.value) for each in client.get_metric_history(live.id, "train/loss")]

    with monkeypatch.context() as patch:
        patch.setattr(client, "log_batch", fail)
        curve.write_text(first + second[:10])
        wait_for(lambda: failures)
    wait_for(points)
    assert client.get_run(live.id).info.status == "RUNNING"
    curve.write_text(first + second)
    live.finish("done", "It is done.")
    assert points() == [(1, 101_000, 1), (2, 102_000, 0.5)]
