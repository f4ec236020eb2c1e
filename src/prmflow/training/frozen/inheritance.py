"""A head on a frozen backbone that goes on from its parent's.

A head's loss has one optimum. So fitting the parent's problems again keeps all that it learnt from them, and leaves
cross-validation honest. Of problems that are gone from the data, only its weights are left. The two heads are therefore
averaged, each weighted by the number of problems that it stands for.
"""

from dataclasses import replace

import torch

from prmflow.config.training import Train
from prmflow.core.progress import note
from prmflow.training.frozen.examples import Examples
from prmflow.training.frozen.export import load_head
from prmflow.training.frozen.scorer import Head
from prmflow.training.frozen.selection import FittedHead, fit_head
from prmflow.training.frozen.store import FeatureStore
from prmflow.training.parent import Parent

FEW_PROBLEMS = 100
"""A head that is fitted on fewer is noisy, so it may be given any small weight."""
MOST_PAST = 3
"""With more data than that, the past weighs at most this many times as much, so that a long line can still change."""


def fit_child(parent: Parent, store: FeatureStore, examples: Examples, params: Train) -> FittedHead:
    """Says what is kept of the parent's head, or why nothing is."""
    head = load_head(parent.source)
    if obstacle := _obstacle(parent, head, store):
        note(f"warning: The head of {parent.name} cannot be kept: {obstacle}. A new head is trained on all labels.")
        return fit_head(store, examples, params)
    own, share = fit_head(store, examples, params, (head.layer, head.readout)), _share(parent, examples)
    averaged = f", and averaged with the parent's, which weighs {share:.0%} for problems that the data may lack"
    note(f"train: warm start from {parent.name}. Its head is fitted again on all problems{averaged if share else ''}")
    if not share:
        return own
    thresholds = torch.tensor([own.scoring.threshold, parent.scoring.threshold]).logit(1e-6)
    # `finished` needs few problems, so the new one stands alone.
    weights, classes = own.head.weights.clone(), parent.classes
    weights[:classes].lerp_(head.weights[:classes], share)
    if surprise := own.head.surprise:
        past = head.surprise.weight if head.surprise else 0.0
        surprise = replace(surprise, weight=(1 - share) * surprise.weight + share * past)
    threshold = thresholds[0].lerp(thresholds[1], share).sigmoid().item()
    return replace(
        own,
        head=replace(head, weights=weights, surprise=surprise),
        scoring=replace(own.scoring, threshold=threshold, surprise=surprise),
        metrics=own.metrics | {"parent_share": share},
    )


def _obstacle(parent: Parent, head: Head, store: FeatureStore) -> str | None:
    if head.layer not in store.layers:
        return f"it reads layer {head.layer}, which is not among train.frozen.depths"
    if parent.scoring.prompt != store.scoring.prompt:
        return "it was fitted under another train.frozen.question"
    if head.readout not in store.readouts:
        return f"it has the readout `{head.readout}`, which is no longer fitted under these settings"
    if parent.scoring.view != store.scoring.view:
        return f"it was fitted on the view {parent.scoring.view}"
    return None


def _share(parent: Parent, examples: Examples) -> float:
    """The weight of the parent's head. One with no record is taken to stand for as many problems as there are now."""
    present = len(examples.parts)
    if parent.ancestry:
        gone = min(len(parent.ancestry.labels.keys() - examples.parts), max(MOST_PAST * present, FEW_PROBLEMS))
    else:
        gone = max(present, FEW_PROBLEMS)
    return gone / (gone + present)
