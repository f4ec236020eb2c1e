"""The part of a run's estimated training that a warm start leaves to do."""

from dataclasses import replace

from prmflow.config.training import Train
from prmflow.data.splits import Splits
from prmflow.inference.pins import pinned_backbone
from prmflow.pipeline.estimate import Cost
from prmflow.training.ancestry import TARGETS
from prmflow.training.parent import parent_of
from prmflow.training.replay import replayed


def after_warm_start(cost: Cost, params: Train, splits: Splits) -> Cost:
    """Counts the new problems only: which of the others get new labels is not known before the run."""
    parent = parent_of(pinned_backbone(params))
    if not parent or not parent.ancestry or parent.head_obstacle(params):
        return cost
    changed = parent.ancestry.changed_settings(params)
    ids = {each.id for each in splits.problems["train"]} | {tree.problem.id for tree in splits.labelled["train"]}
    new = len(ids - parent.trained_on.ids if parent.trained_on else ids)
    if set(changed).intersection(TARGETS) or (changed and not new) or not ids:
        return cost
    # A frozen backbone's features of the old problems are stored.
    share = (new if params.mode == "frozen" else new + replayed(new, len(ids) - new)) / len(ids)
    work = replace(cost.work, trained_tokens=share * cost.work.trained_tokens)
    return replace(cost, work=work, seconds=cost.seconds | {"training": share * cost.seconds["training"]})
