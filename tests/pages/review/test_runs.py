"""A review and a run of the same workspace, and the model that a run leaves."""

import asyncio
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from dvc.repo import Repo
from prmflow.stages.train import train

from prmflow.config.document import read_document
from prmflow.pages.review.queue import BATCH_FILE, URGENT_FILE, BackgroundScorer, print_scores
from prmflow.pages.review.ratings import DataInUseError
from prmflow.pages.review.site import open_queue
from prmflow.training.frozen.features import FrozenBackbone
from prmflow.workspace.dvc.dependencies import TEMPLATE
from support.labelled import labelled_trees, saved
from support.reviewing import empty_workspace, labels_in, queue_of, sampled, with_trees
from support.small import PROBLEMS, configure
from support.waiting import wait_for


@pytest.fixture
def workspace(tmp_path):
    return with_trees(empty_workspace(tmp_path), [sampled(name, (["One.", "Two."], False)) for name in "ab"])


@pytest.mark.parametrize("dependency", ["data", "params.yaml"])
def test_a_save_waits_only_for_a_stage_that_reads_the_data(workspace, monkeypatch, dependency):
    queue, root = queue_of(workspace), workspace.root
    solution, command = queue.next(None), "touch started; while [ ! -e ended ]; do sleep 0.05; done"
    monkeypatch.chdir(root)
    (root / "dvc.yaml").write_text(json.dumps({"stages": {"slow": {"cmd": command, "deps": [dependency]}}}))
    with workspace.locked(), Repo.init(no_scm=True) as repo, ThreadPoolExecutor(1) as pool:

        def rate_meanwhile():
            try:
                wait_for((root / "started").exists, 60)
                queue.file.rate(solution, 0, "right")
            finally:
                (root / "ended").touch()

        rated = pool.submit(rate_meanwhile)
        repo.reproduce("slow")
        assert isinstance(rated.exception(), DataInUseError) == (dependency == "data")
        assert labels_in(workspace) == ([] if dependency == "data" else [["right", None]])
        queue.file.rate(solution, 1, "wrong")
    assert labels_in(workspace)[0][1] == "wrong"


def test_the_review_goes_on_while_a_run_has_removed_the_outputs(workspace):
    queue = queue_of(workspace)
    first = queue.next(None)
    for file in (workspace.samples("train"), workspace.imported("train"), workspace.problems("train")):
        file.unlink()
    second = queue.next(first.id)
    queue.file.rate(second, 0, "wrong")
    assert (labels_in(workspace), queue.next(second.id)) == ([["wrong", None]], None)


def test_a_model_that_cannot_score_is_reported_and_rating_goes_on(workspace, tmp_path):
    queue = open_queue(workspace, BackgroundScorer(workspace, str(tmp_path / "no/model"), tmp_path / "requests"))
    wait_for(lambda: not queue.scorer.is_running)
    assert "no/model" in queue.scorer.trouble
    assert queue.next(None)


def test_a_frozen_model_scores_from_stored_features_unless_its_parameters_changed(tmp_path, backbone, monkeypatch):
    workspace = empty_workspace(tmp_path, train__backbone=backbone, train__precision="fp32")
    trees = labelled_trees(PROBLEMS[:12])
    saved(trees, with_trees(workspace, trees).labels)
    (tmp_path / "dvc.yaml").write_text(TEMPLATE.read_text())
    train(workspace, workspace.params())
    workspace.weights.rename(workspace.model)
    locked = {"params": {"params.yaml": {"train": read_document(workspace.params_file)["train"]}}}
    workspace.lock_file.write_text(json.dumps({"stages": {"evaluate": locked}}))
    rows = [(tree.problem.id, tree.problem.question, tree.rollouts[0].steps[:1]) for tree in trees[:3]]

    def scores():
        (tmp_path / BATCH_FILE).write_text(json.dumps(rows))
        (tmp_path / URGENT_FILE).write_text(json.dumps(rows[-1:]))
        asyncio.run(print_scores(workspace, None, tmp_path, output := io.StringIO()))
        return [(key, score) for key, [score], _ in map(json.loads, output.getvalue().splitlines())]

    monkeypatch.setattr(FrozenBackbone, "features", None)
    with monkeypatch.context() as patch:
        patch.setattr("prmflow.pages.review.queue.ModelChoice", None)
        stored = scores()
    assert [key for key, _ in stored] == [rows[2][0], rows[0][0], rows[1][0]]
    configure(workspace, train__backbone="another/backbone")
    assert dict(scores()) == pytest.approx(dict(stored), abs=1e-3)
