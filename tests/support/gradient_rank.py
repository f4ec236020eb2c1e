"""One rank of the gradient tests: takes one step under each ZeRO stage, and saves the gradients and the model."""

import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state
from transformers import AutoTokenizer

from prmflow.config.model_stages import TrainParams
from prmflow.core.tree import read_trees
from prmflow.model.encoder import Encoder
from prmflow.model.packing import marked_logits
from prmflow.model.scores import ScoringConfig
from prmflow.training.backbone import load_backbone
from prmflow.training.examples import build_examples
from prmflow.training.rank import process_group
from prmflow.training.trainer import Trainer, choose_zero_config, loading_in_shards

REPEATS = 16
"""A power of two, so that dividing the loss by it rounds nothing."""


def first_gradients(network, trainer, zero):
    """After one step, Adam's first moment is a tenth of the gradient that it was given."""
    optimizer = trainer.engine.optimizer
    if zero.stage in (1, 2):  # DeepSpeed linked the optimizer's state before the second parameter group had any.
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()
    return {
        name: 10 * (safe_get_full_optimizer_state(each, "exp_avg") if zero.stage else optimizer.state[each]["exp_avg"])
        for name, each in network.named_parameters()
        if each.requires_grad
    }


def accumulate(backbone, trees, out, stage, offload):
    """The head's gradient in bf16 from one micro-batch, and from a step that repeats it. The two should be equal."""
    params, found = TrainParams(backbone=backbone, zero_stage=stage, precision="bf16", max_grad_norm=0), []
    examples = build_examples(
        read_trees(trees), Encoder(AutoTokenizer.from_pretrained(backbone), ScoringConfig()), params, False
    )
    params = params.model_copy(update={"micro_batch_tokens": 1})
    for repeats in (1, REPEATS):
        zero = choose_zero_config(params, offload)
        with loading_in_shards(params, zero, torch.bfloat16):
            network = load_backbone(params, torch.bfloat16)
        trainer = Trainer(network, params, zero, total_steps=10)
        trainer.step(examples.problems[0][:1] * repeats, examples)
        found.append(first_gradients(network, trainer, zero)["score.weight"])
    torch.save(found, out / f"sums-zero{stage}-{offload}.pt")


def take_step(backbone, trees, out, stage, dtype, offload="none", **options):
    params = TrainParams(
        backbone=backbone,
        zero_stage=stage,
        precision="bf16" if dtype == torch.bfloat16 else "fp32",
        max_grad_norm=0,
        learning_rate=1e-2,
        micro_batch_tokens=150,
        gradient_checkpointing=stage in (1, 3),
        **options,
    )
    zero, tokenizer = choose_zero_config(params, offload), AutoTokenizer.from_pretrained(backbone)
    with loading_in_shards(params, zero, dtype):
        network = load_backbone(params, dtype)
    loaded = sum(getattr(each, "ds_tensor", each).numel() for each in network.base_model.parameters())
    # Under the zero head that training starts with, the backbone's first gradient is zero.
    with deepspeed.zero.GatheredParameters(network.score.weight, modifier_rank=0):
        assert not network.score.weight.any()
        network.score.weight.data[0] = torch.linspace(-0.2, 0.2, 32)
    examples = build_examples(read_trees(trees), Encoder(tokenizer, ScoringConfig()), params, branching=True)
    bundles = [bundle for problem in examples.problems for bundle in problem]
    trainer = Trainer(network, params, zero, total_steps=10)
    loss = trainer.step(bundles, examples)

    gradients = first_gradients(network, trainer, zero)

    # With one row, a second rank has nothing to do, and must not leave the first waiting.
    trainer.step(bundles[:1], examples)
    with torch.no_grad():
        logits, numbers = marked_logits(network, [row for rows in bundles for row in rows], True, trainer.engine)
    trainer.save(out)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(out)
        ScoringConfig().save(out)
        scores = logits[:, 0].sigmoid().cpu()[numbers.argsort()]
        torch.save({"loss": loss, "gradients": gradients, "scores": scores, "loaded": loaded}, out / "step.pt")


if __name__ == "__main__":
    backbone, trees, out = sys.argv[1], *map(Path, sys.argv[2:])
    with process_group():
        for dtype, precision in ((torch.float32, "fp32"), (torch.bfloat16, "bf16")):
            for stage in range(4):
                take_step(backbone, trees, out / f"zero{stage}-{precision}", stage, dtype)
        take_step(backbone, trees, out / "pairwise", 2, torch.float32, loss="pairwise")
        take_step(backbone, trees, out / "visit_weighted", 2, torch.float32, loss="visit_weighted")
        take_step(backbone, trees, out / "lora", 3, torch.float32, lora_rank=4)
        for offload in ("optimizer", "all"):
            take_step(backbone, trees, out / f"offload-{offload}", 3, torch.float32, offload)
        if dist.get_world_size() == 1:
            for stage, offload in [*((stage, "none") for stage in range(4)), (3, "optimizer")]:
                accumulate(backbone, trees, out, stage, offload)
