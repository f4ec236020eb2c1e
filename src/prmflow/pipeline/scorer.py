"""A trained model on every card, for evaluation and the gate."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from prmflow.config.params import Params
from prmflow.config.training import Train
from prmflow.inference.gpus import present_gpus
from prmflow.inference.pins import pinned_backbone
from prmflow.pipeline.workspace import Workspace
from prmflow.planning.places import every_place
from prmflow.reward.protocol import BatchScorer
from prmflow.reward.scores import ScoringConfig

if TYPE_CHECKING:
    from prmflow.reward.workers import Model


def own_scorer(workspace: Workspace, params: Params) -> AbstractContextManager[BatchScorer]:
    """A head on a frozen backbone reads the stored features, so the next head is evaluated in seconds."""
    if not ScoringConfig.load(workspace.model).readout:
        return folder_scorer(workspace.model, params)
    return _on_every_card(partial(_stored, workspace.model, workspace.features, pinned_backbone(params.train)), params)


def folder_scorer(folder: Path, params: Params) -> AbstractContextManager[BatchScorer]:
    return _on_every_card(partial(_whole, folder, params.evaluate.bf16), params)


@contextmanager
def _on_every_card(load: Callable[[], "Model"], params: Params) -> Iterator[BatchScorer]:
    from prmflow.reward.workers import start_workers

    if (places := every_place(params.runtime, present_gpus())).is_this_process:
        yield load()
    else:
        with start_workers(load, places) as workers:
            yield workers


def _whole(folder: Path, fast: bool) -> "Model":
    from prmflow.reward.loading import load_folder

    return replace(load_folder(folder, fast=fast), stops_at_context=True)


def _stored(folder: Path, features: Path, params: Train) -> "Model":
    from prmflow.training.frozen.export import load_head
    from prmflow.training.frozen.scorer import StoredScorer
    from prmflow.training.frozen.store import FeatureStore

    return StoredScorer(FeatureStore(features, params, ScoringConfig.load(folder)), load_head(folder))
