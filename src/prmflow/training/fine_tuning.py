"""The DeepSpeed fine-tuning loop that each rank runs."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from prmflow.config.hub import backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.files import digest, write_json
from prmflow.core.labels import training_trees
from prmflow.core.progress import Progress, note
from prmflow.hardware.devices import fastest_dtype
from prmflow.model.attention import shares_prefixes
from prmflow.model.encoder import Encoder
from prmflow.model.packing import Bundle
from prmflow.training.backbone import backbone_config, check_backbone, load_backbone
from prmflow.training.checkpoints import Checkpoints
from prmflow.training.examples import Examples, build_examples, sft_examples
from prmflow.training.launch import Job
from prmflow.training.objective import get_objective
from prmflow.training.parent import epochs, new_to, parent_of, replayed, with_lower_rates
from prmflow.training.trainer import Trainer, choose_zero_config, loading_in_shards
from prmflow.training.watch import Watch, tokens_in

DIVERGED_FACTOR = 100
"""A multiple of a guess's loss. It means logits near 70 on the wrong side, which no hard batch explains."""
WORSE_THAN_A_GUESS = 1.5
"""The multiple, over a whole epoch, that earns a warning. Labels with nothing to learn stay near 1."""

Problems = list[list[Bundle]]


@dataclass(frozen=True)
class Divergence:
    classes: int
    """What a guess chooses among: right and wrong, the three classes, or the vocabulary."""
    rates: str
    """The parameters that set the learning rate."""

    @property
    def guess(self) -> float:
        return math.log(self.classes)

    def check_step(self, step: int, loss: float) -> None:
        if loss <= DIVERGED_FACTOR * self.guess:  # False for NaN.
            return
        if step == 1:
            raise InputError(
                f"The loss is {loss:.3g} before anything is learnt. Check the weights of train.backbone, or set "
                "train.precision to fp32."
            )
        raise InputError(
            f"Training has diverged: the loss is {loss:.3g} at step {step}, where guessing gives {self.guess:.2f}. "
            f"Lower {self.rates}."
        )

    def warn_of_last_epoch(self, loss: float) -> None:
        if loss > WORSE_THAN_A_GUESS * self.guess:
            note(
                f"warning: the loss of the last epoch is {loss:.2f}, where guessing gives {self.guess:.2f}. "
                f"Lower {self.rates}."
            )


def fine_tune(job: Job) -> None:
    params, is_main, title = job.params, dist.get_rank() == 0, "tune" if job.as_language_model else "train"
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}.get(params.precision) or fastest_dtype("training")
    check_backbone(params)
    zero, source = choose_zero_config(params, job.offload), backbone_source(params)
    tokenizer = source.load(AutoTokenizer)
    branching = shares_prefixes(backbone_config(params), params.max_length, quietly=not is_main)
    build = sft_examples if job.as_language_model else build_examples
    examples = build(training_trees(job.trees), Encoder(tokenizer, job.scoring), params, branching)
    scoring = replace(job.scoring, has_finished=examples.has_endings)
    with loading_in_shards(params, zero, dtype):
        network = load_backbone(params, dtype, job.as_language_model, scoring.has_finished)
    if is_main and (lost := examples.counts["labels_past_max_length"] + examples.counts["solutions_past_max_length"]):
        note(f"{title}: {lost} examples lie past train.max_length ({params.max_length}) and are left out")
    if is_main and torch.cuda.is_available():
        note(f"{title}: {zero}, with a world size of {dist.get_world_size()}")

    new, old = _new_and_old(job, examples, quietly=not is_main)
    steps = list(_steps(new, old, params))
    trainer = Trainer(network, with_lower_rates(params) if old else params, zero, len(steps))
    checkpoints = Checkpoints(trainer.engine, zero, job.folder, job.checkpoint_seconds)
    if (losses := checkpoints.resume()) and is_main:
        note(f"{title}: resuming after step {len(losses)} of {len(steps)}")
    watch = job.watched and Watch(job.watched, title, trainer, steps, is_main)
    if watch and not job.as_language_model:
        # Without decoys, and with every label, however few rollouts it rests on.
        plain, lenient = (
            Encoder(tokenizer, replace(scoring, has_finished=False)),
            params.model_copy(update={"min_visits": 1}),
        )
        watch.hold_out(lambda trees: build_examples(trees, plain, lenient, branching), examples.has_endings)
    divergence, started = _divergence(job, network), time.monotonic()
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(title, len(steps) - len(losses), "steps")) if is_main else None
        for bundles in steps[len(losses) :]:
            # Each step has its own seed, so that dropout is the same after a resume.
            torch.manual_seed(int(digest(params.seed, len(losses), dist.get_rank()), 16))
            rate, before = trainer.engine.get_lr()[0], time.monotonic()
            losses.append(loss := trainer.step(bundles, examples))
            if watch:
                watch.record(len(losses), loss, rate, time.monotonic() - before)
            divergence.check_step(len(losses), loss)
            checkpoints.save_if_due(losses)
            if progress:
                progress.advance(detail=f"loss {loss:.3f}")

    seconds = time.monotonic() - started
    trainer.save(job.model)
    if is_main:
        tokenizer.save_pretrained(job.model)
        if get_objective(params).predicts_success:
            # The score is a probability of success, so the threshold is relative to the policy's success rate.
            scoring = replace(scoring, threshold=examples.mean_target() / 2)
        if not job.as_language_model:
            scoring.save(job.model)
        summary = {"steps": len(steps), "last_epoch_loss": fmean(losses[-len(steps) // params.epochs :])}
        if old:
            summary |= {"new_problems": len(new), "replayed_per_epoch": replayed(len(new), len(old))}
            summary["tokens_trained"] = sum(map(tokens_in, steps))
        divergence.warn_of_last_epoch(summary["last_epoch_loss"])
        curve = [{"step": step, "loss": loss} for step, loss in enumerate(losses, start=1)]
        metrics = dict(sorted(examples.counts.items())) | summary
        write_json(job.report, {"metrics": metrics, "curve": curve, "seconds": seconds})


def _divergence(job: Job, network: Any) -> Divergence:
    if job.as_language_model:
        return Divergence(network.config.get_text_config().vocab_size, "train.tune_learning_rate")
    return Divergence(max(get_objective(job.params).classes, 2), "train.learning_rate and train.head_learning_rate")


def _new_and_old(job: Job, examples: Examples, quietly: bool) -> tuple[Problems, Problems]:
    """Every epoch trains on all that are new, and on some that are old. Without a parent, all are new."""
    parent = parent_of(job.params)
    if not parent or parent.head_obstacle(job.params):
        return examples.problems, []
    ids, new, old = new_to(parent, job.params, job.trees, job.scoring) or set(), Problems(), Problems()
    for problem, bundles in zip(examples.problem_ids, examples.problems, strict=True):
        (new if problem in ids else old).append(bundles)
    if not new:  # Then it is the settings that are new, and they apply to every problem.
        new, old = old, []
    if not quietly:
        some = f"{len(new)} new or relabelled problems and {replayed(len(new), len(old))} of the {len(old)} others"
        note(f"train: warm start from {parent.name}, with its head. An epoch has {some if old else 'all problems'}")
    return new, old


def _steps(new: Problems, old: Problems, params: TrainParams) -> Iterator[list[Bundle]]:
    for problems in epochs(new, old, params):
        for first in range(0, len(problems), params.batch_size):
            yield [bundle for bundles in problems[first : first + params.batch_size] for bundle in bundles]
