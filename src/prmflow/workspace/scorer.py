"""The workspace's own model, for evaluation and the gate."""

from prmflow.config.params import Params
from prmflow.models.pins import pinned_backbone
from prmflow.reward.card import Card
from prmflow.reward.protocol import BatchScorer
from prmflow.workspace.layout import Workspace


def own_scorer(workspace: Workspace, params: Params) -> BatchScorer:
    """A head on a frozen backbone reads the stored features, so the next head is evaluated in seconds."""
    from prmflow.reward.loading import load_folder
    from prmflow.training.frozen.export import load_head
    from prmflow.training.frozen.scorer import StoredScorer
    from prmflow.training.frozen.store import FeatureStore

    if not (card := Card.load(workspace.model)).readout:
        return load_folder(workspace.model, fast=params.evaluate.bf16)
    return StoredScorer(
        FeatureStore(workspace.features, pinned_backbone(params.train), card), load_head(workspace.model)
    )
