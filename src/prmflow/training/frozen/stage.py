"""What each rank runs to train on a frozen backbone. All compute features, and rank 0 fits the head."""

from itertools import islice

import torch.distributed as dist

from prmflow.core.errors import InputError
from prmflow.core.files import write_json
from prmflow.core.progress import note
from prmflow.data.labels.precedence import training_trees
from prmflow.training.backbone import check_backbone
from prmflow.training.frozen.examples import build_examples
from prmflow.training.frozen.export import export
from prmflow.training.frozen.inheritance import fit_child
from prmflow.training.frozen.selection import fit_head
from prmflow.training.frozen.store import FeatureStore
from prmflow.training.launch import Job
from prmflow.training.objective import get_objective
from prmflow.training.parent import base_of, parent_of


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
