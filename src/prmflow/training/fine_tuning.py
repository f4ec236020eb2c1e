"""What each rank runs to fine-tune: the problems of each step, the loop, and the watch that is kept on its loss."""

import json
import math
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from prmflow.config.hub import backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.files import digest
from prmflow.core.labels import training_trees
from prmflow.core.progress import Progress, note
from prmflow.core.tree import read_trees
from prmflow.hardware.devices import fastest_dtype
from prmflow.model.attention import shares_prefixes
from prmflow.model.encoder import Encoder
from prmflow.model.packing import Bundle
from prmflow.training.backbone import backbone_config, check_backbone, load_backbone
from prmflow.training.examples import Examples, build_examples, sft_examples, tokens_in
from prmflow.training.launch import CURVE, HELD_OUT, Job
from prmflow.training.objective import get_objective
from prmflow.training.parent import continued_parent
from prmflow.training.trainer import Checkpoints, Trainer, choose_zero_config, loading_in_shards, note_on_rank_0

REPLAY = 2
"""In a warm start: old problems for each new one, in each epoch."""
RATE_FACTOR = 0.3
"""The parent's rates had decayed to zero. At their full height, a short run undoes more than it adds."""

DIVERGED_FACTOR = 100
"""A multiple of a guess's loss. It means logits near 70 on the wrong side, which no hard batch explains."""
WORSE_THAN_A_GUESS = 1.5
"""The multiple, over a whole epoch, that earns a warning. Labels with nothing to learn stay near 1."""

EVALUATIONS, FEWEST_HELD_OUT = 10, 8
HELD_OUT_SHARE = 0.015
"""Of all the tokens that are trained on. A forward pass costs a third of a step, so this adds about 5% to the time."""

Problems = list[list[Bundle]]


def fine_tune(job: Job) -> None:
    params, is_main, title = job.params, dist.get_rank() == 0, "tune" if job.as_language_model else "train"
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}.get(params.precision) or fastest_dtype("training")
    check_backbone(params)
    zero, tokenizer = choose_zero_config(params, job.offload), backbone_source(params).load(AutoTokenizer)
    branching = shares_prefixes(backbone_config(params), params.max_length, quietly=not is_main)
    build = sft_examples if job.as_language_model else build_examples
    examples = build(training_trees(job.trees), Encoder(tokenizer, job.scoring), params, branching)
    with loading_in_shards(params, zero, dtype):
        network = load_backbone(params, dtype, job.as_language_model, examples.has_endings)
    if lost := examples.counts["labels_past_max_length"] + examples.counts["solutions_past_max_length"]:
        note_on_rank_0(f"{title}: {lost} examples lie past train.max_length ({params.max_length}) and are left out")
    if torch.cuda.is_available():
        note_on_rank_0(f"{title}: {zero}, with a world size of {dist.get_world_size()}")

    new, old = _new_and_old(job, examples)
    steps = list(plan_steps(new, old, params))
    lowered = {name: RATE_FACTOR * getattr(params, name) for name in ("learning_rate", "head_learning_rate")}
    trainer = Trainer(network, params.model_copy(update=lowered) if old else params, zero, len(steps))
    checkpoints = Checkpoints(trainer.engine, zero, job.folder, job.checkpoint_seconds)
    if losses := checkpoints.resume():
        note_on_rank_0(f"{title}: resuming after step {len(losses)} of {len(steps)}")
    held_out = _held_out(job, tokenizer, examples, sum(map(tokens_in, steps)))
    divergence, started = _divergence(job, network), time.monotonic()
    with Progress(title, len(steps) - len(losses), "steps", quiet=not is_main) as progress:
        for step, bundles in enumerate(steps[len(losses) :], start=len(losses) + 1):
            # Each step has its own seed, so that dropout is the same after a resume.
            torch.manual_seed(int(digest(params.seed, step - 1, dist.get_rank()), 16))
            rate, before = trainer.engine.get_lr()[0], time.monotonic()
            losses.append(loss := trainer.step(bundles, examples))
            if job.watched:
                figures = {"loss": loss, "learning_rate": rate, "grad_norm": trainer.grad_norm}
                figures["tokens_per_second"] = tokens_in(bundles) / (time.monotonic() - before)
                if held_out and (step in (1, len(steps)) or step % math.ceil(len(steps) / EVALUATIONS) == 0):
                    figures["held_out_loss"] = trainer.loss_on(held_out)
                _show(job.watched, title, step, figures)
            divergence.check_step(step, loss)
            checkpoints.save_if_due(losses)
            progress.advance(detail=f"loss {loss:.3f}")

    seconds = time.monotonic() - started
    trainer.save(job.model)
    if not is_main:
        return
    tokenizer.save_pretrained(job.model)
    if not job.as_language_model:
        # Where the score is a probability of success, the threshold is relative to the policy's success rate.
        threshold = examples.mean_target() / 2 if get_objective(params).predicts_success else job.scoring.threshold
        replace(job.scoring, has_finished=examples.has_endings, threshold=threshold).save(job.model)
    summary = {"last_epoch_loss": fmean(losses[-len(steps) // params.epochs :])}
    if old:
        summary |= {"new_problems": len(new), "replayed_per_epoch": _replayed(new, old)}
        summary["tokens_trained"] = sum(map(tokens_in, steps))
    divergence.warn_of_last_epoch(summary["last_epoch_loss"])
    job.write_report(examples.counts, summary, losses, seconds=seconds)


def _new_and_old(job: Job, examples: Examples) -> tuple[Problems, Problems]:
    """Without a parent, all problems are new."""
    if not (parent := continued_parent(job.params)):
        return examples.problems, []
    ids, new, old = parent.new_problems(job.params, job.trees, job.scoring) or set(), Problems(), Problems()
    for problem, bundles in zip(examples.problem_ids, examples.problems, strict=True):
        (new if problem in ids else old).append(bundles)
    if not new:  # Then it is the settings that are new, and they apply to every problem.
        new, old = old, []
    some = f"{len(new)} new or relabelled problems and {_replayed(new, old)} of the {len(old)} others"
    note_on_rank_0(
        f"train: warm start from {parent.name}, with its head. An epoch has {some if old else 'all problems'}"
    )
    return new, old


def plan_steps(new: Problems, old: Problems, params: TrainParams) -> Iterator[list[Bundle]]:
    """The bundles of each step. Every epoch has all the new problems, and another draw of the old ones."""
    rng, problems = random.Random(params.seed), list(new)
    for _ in range(params.epochs):
        if old:
            problems = new + rng.sample(old, _replayed(new, old))
        rng.shuffle(problems)
        for first in range(0, len(problems), params.batch_size):
            yield [bundle for bundles in problems[first : first + params.batch_size] for bundle in bundles]


def _replayed(new: Problems, old: Problems) -> int:
    return min(REPLAY * len(new), len(old))


def _held_out(job: Job, tokenizer: Any, trained: Examples, tokens: int) -> Examples | None:
    """For a watched run that trains on this many `tokens`. None if its folder has no labels that the loss can use."""
    if not job.watched or job.as_language_model:
        return None
    # Without decoys, and with every label, however few rollouts it rests on.
    encoder = Encoder(tokenizer, replace(job.scoring, has_finished=False))
    params = job.params.model_copy(update={"min_visits": 1})
    try:
        examples = build_examples(read_trees(job.watched / HELD_OUT), encoder, params, trained.branching)
    except InputError:
        return None
    count = sum(total <= HELD_OUT_SHARE * tokens for total in accumulate(map(tokens_in, examples.problems)))
    return replace(examples, problems=examples.problems[: max(FEWEST_HELD_OUT, count)], has_endings=trained.has_endings)


def _show(watched: Path, title: str, step: int, figures: dict[str, float | None]) -> None:
    if dist.get_rank() == 0:
        named = {f"{title}/{name}": value for name, value in figures.items() if value is not None}
        with suppress(OSError), (watched / CURVE).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "time": time.time(), "figures": named}) + "\n")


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


def _divergence(job: Job, network: Any) -> Divergence:
    if job.as_language_model:
        return Divergence(network.config.get_text_config().vocab_size, "train.tune_learning_rate")
    return Divergence(max(get_objective(job.params).classes, 2), "train.learning_rate and train.head_learning_rate")
