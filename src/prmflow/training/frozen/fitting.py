"""What each rank runs to train on a frozen backbone. All compute features, and rank 0 fits the head.

A head's loss has one optimum. So fitting the parent's problems again keeps all that it learnt from them, and leaves
cross-validation honest. Of problems that are gone from the data, only its weights are left. The two heads are therefore
averaged, each weighted by the number of problems that it stands for.
"""

from dataclasses import replace
from itertools import islice

import torch
import torch.distributed as dist

from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.files import write_json
from prmflow.core.labels import training_trees
from prmflow.core.progress import note
from prmflow.training.backbone import check_backbone
from prmflow.training.frozen.cross_validation import FittedHead, fit_head
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.head import Head, export, load_head
from prmflow.training.frozen.training_set import TrainingSet, build_examples
from prmflow.training.launch import Job
from prmflow.training.objective import get_objective
from prmflow.training.parent import Parent, base_of, parent_of

FEW_PROBLEMS = 100
"""A head that is fitted on fewer is noisy, so it may be given any small weight."""
MOST_PAST = 3
"""With more data than that, the past weighs at most this many times as much, so that a long line can still change."""


def fit_child(parent: Parent, store: FeatureStore, examples: TrainingSet, params: TrainParams) -> FittedHead:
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


def _share(parent: Parent, examples: TrainingSet) -> float:
    """The weight of the parent's head. One with no record is taken to stand for as many problems as there are now."""
    present = len(examples.parts)
    if parent.ancestry:
        gone = min(len(parent.ancestry.labels.keys() - examples.parts), max(MOST_PAST * present, FEW_PROBLEMS))
    else:
        gone = max(present, FEW_PROBLEMS)
    return gone / (gone + present)


def train_head(job: Job) -> None:
    params, rank = base_of(job.params), dist.get_rank()
    check_backbone(params)
    store = FeatureStore(job.features, params, job.scoring)
    longest = min(params.max_length, store.context or params.max_length)
    examples = build_examples(training_trees(job.trees), store, params.model_copy(update={"max_length": longest}))
    if rank == 0 and (lost := examples.counts["labels_past_max_length"]):
        note(f"train: {lost} examples lie past train.max_length or the context ({longest}) and are left out")
    if get_objective(params).steps_per_term == 1 and len(targets := examples.own_targets) < 2:
        raise InputError(
            f"All {examples.counts['labels']} training labels are {'right' if all(targets) else 'wrong'} steps, "
            "and a head needs both kinds. Add the other kind, or see whether prepare left its rows out."
        )
    store.fill(dict(islice(examples.parts.items(), rank, None, dist.get_world_size())), None if rank else "train")
    store.unload()
    dist.barrier()
    if rank:
        return

    if (parent := parent_of(job.params)) and not parent.head_obstacle(params):
        fitted = fit_child(parent, store, examples, params)
    else:
        fitted = fit_head(store, examples, params)
    export(fitted.head, params, job.model)
    store.tokenizer.save_pretrained(job.model)
    fitted.scoring.save(job.model)
    note(
        f"train: the head reads layer {fitted.head.layer} by the readout `{fitted.head.readout}`, with a "
        f"cross-validated step AUC of {fitted.metrics['cross_validated_auc']:.3f}"
    )
    summary = {"steps": len(fitted.curve), "last_epoch_loss": fitted.curve[-1]} | fitted.metrics
    curve = [{"step": step, "loss": loss} for step, loss in enumerate(fitted.curve, start=1)]
    write_json(job.report, {"metrics": dict(sorted(examples.counts.items())) | summary, "curve": curve})
