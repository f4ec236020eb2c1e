"""Opening a trained model on every GPU, for evaluation and the gate."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from prmflow.config.params import Params
from prmflow.config.runtime import Runtime
from prmflow.config.training import Train
from prmflow.inference.gpus import present_gpus
from prmflow.inference.pins import pinned_backbone
from prmflow.pipeline.workspace import Workspace
from prmflow.planning.scorers import on_every_gpu
from prmflow.reward.batcher import UNMERGED, Batcher
from prmflow.reward.scores import ScoringConfig
from prmflow.training.parent import base_of

if TYPE_CHECKING:
    from prmflow.reward.backends.local import Model


def workspace_scorer(workspace: Workspace, params: Params) -> AbstractAsyncContextManager[Batcher]:
    """For the steps' probabilities, which are the same before and after calibration."""
    return _open_batcher(own_model_loader(workspace.weights, workspace, params), params.runtime)


def own_model_loader(folder: Path, workspace: Workspace, params: Params) -> Callable[[], "Model"]:
    """For a model that `params` trained. A frozen backbone's head reuses stored features, so it scores in seconds."""
    if ScoringConfig.load(folder).readout:
        return partial(_head_on_features, folder, workspace.features, base_of(pinned_backbone(params.train)))
    return partial(_network, folder, params.evaluate.bf16)


def folder_scorer(folder: Path, params: Params) -> AbstractAsyncContextManager[Batcher]:
    return _open_batcher(partial(_network, folder, params.evaluate.bf16), params.runtime)


def _open_batcher(load: Callable[[], "Model"], runtime: Runtime) -> AbstractAsyncContextManager[Batcher]:
    from prmflow.reward.backends.replicas import open_replicas

    return open_replicas(load, on_every_gpu(runtime, present_gpus()), UNMERGED)


def _network(folder: Path, fast: bool) -> "Model":
    from prmflow.reward.loading import load_folder

    return load_folder(folder, fast=fast)


def _head_on_features(folder: Path, features: Path, params: Train) -> "Model":
    from prmflow.inference.hardware import keep_freed_memory
    from prmflow.training.frozen.export import load_head
    from prmflow.training.frozen.scorer import StoredScorer
    from prmflow.training.frozen.store import FeatureStore

    keep_freed_memory()
    return StoredScorer(FeatureStore(features, params, ScoringConfig.load(folder)), load_head(folder))
