"""A run that is killed, and then started again. tests/operations kills twenty, in every stage."""

import shutil
import signal

import mlflow
import pytest

from prmflow.registry.lineage import weights_hash
from support.commands import prmflow
from support.first_run import versions
from support.small import family, started
from support.waiting import has_ended, wait_for

pytestmark = pytest.mark.flows


def stored_rollouts(root):
    """A journal has a header, then a line for each rollout. A kill may tear its last line."""
    return sum(file.read_text().count("\n") - 1 for file in (root / ".prmflow/samples").rglob("*.jsonl"))


def sampled(requests):
    return sum(request["n"] for request in requests)


def test_a_killed_run_keeps_its_samples_and_ends_as_an_unbroken_one_does(first_run, tmp_path, monkeypatch):
    root, log, server = tmp_path / "workspace", tmp_path / "log", first_run.server
    prmflow("init", root, cwd=tmp_path)
    shutil.copy(first_run.snapshot / "params.yaml", root)
    first_run.point_at_server(root)

    with monkeypatch.context() as patch, started("run", "--set", "runtime.concurrency=4", cwd=root, log=log) as run:
        patch.setattr(server, "delay", 0.05)  # So that annotation lasts long enough to be caught in the middle.
        wait_for(lambda: run.poll() is not None or "Starting annotate" in log.read_text())
        before_annotation = stored_rollouts(root)
        wait_for(lambda: run.poll() is not None or stored_rollouts(root) > before_annotation + 40)
        others = family(run)
        run.kill()  # It alone, as the kernel does when memory runs out.
        assert run.wait() == -signal.SIGKILL, log.read_text()
    wait_for(lambda: all(map(has_ended, others)))
    assert not (root / "outputs/labels.jsonl").exists()

    client = mlflow.MlflowClient(f"sqlite:///{root / 'mlflow.db'}")
    [killed] = client.search_runs([client.get_experiment_by_name("prm").experiment_id])
    assert (killed.info.status, "seconds/prepare" in killed.data.metrics) == ("RUNNING", True)

    kept, requests = stored_rollouts(root), len(server.requests)
    prmflow("run", cwd=root)
    assert client.get_run(killed.info.run_id).info.status == "KILLED"
    assert sampled(server.requests[requests:]) == stored_rollouts(first_run.snapshot) - kept
    for name in ("outputs/labels.jsonl", "outputs/model/model.safetensors", "dvc.lock"):
        assert (root / name).read_bytes() == (first_run.snapshot / name).read_bytes(), name
    assert versions(root) == {1: ["challenger", "champion"]}
    assert list(root.rglob("*.draft")) == []

    requests = len(server.requests)
    prmflow("reproduce", "1", cwd=root)
    assert weights_hash(root / "reproduced/prm-1/outputs/model") == weights_hash(root / "outputs/model")
    assert len(server.requests) == requests
