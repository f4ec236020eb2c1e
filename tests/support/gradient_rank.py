"""One rank of the gradient tests: takes one step under each ZeRO stage, and saves the gradients and the model."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state
from transformers import AutoTokenizer

from prmflow.config.training import Train
from prmflow.reward.card import Card
from prmflow.reward.encoder import Encoder
from prmflow.reward.passes import marked_logits
from prmflow.training.backbone import load_backbone
from prmflow.training.examples import build_examples
from prmflow.training.rank import process_group
from prmflow.training.trainer import Trainer
from prmflow.tree import read_trees


def take_step(backbone, trees, out, stage, dtype, **options):
    params = Train(
        backbone=backbone,
        zero_stage=stage,
        max_grad_norm=0,
        learning_rate=1e-2,
        micro_batch_tokens=150,
        freeze_embeddings=stage == 3 and dtype == torch.bfloat16,
        gradient_checkpointing=stage in (1, 3),
        **options,
    )
    network, tokenizer = load_backbone(params, dtype), AutoTokenizer.from_pretrained(backbone)
    # Under the zero head that training starts with, the backbone's first gradient is zero.
    network.score.weight.data[0] = torch.linspace(-0.2, 0.2, 32)
    examples = build_examples(read_trees(trees), Encoder(tokenizer, Card()), params, branching=True)
    bundles = [bundle for problem in examples.problems for bundle in problem]
    trainer = Trainer(network, params, total_steps=10)
    loss = trainer.step(bundles, examples)

    if stage in (1, 2):  # DeepSpeed linked the optimizer's state before the second parameter group had any.
        trainer.engine.optimizer._hp_optimizer_states_linked = False
        trainer.engine.optimizer._lazy_init_hp_params_optimizer_state()
    gradients = {}
    if dtype == torch.float32 and not params.lora_rank:
        for name, parameter in network.named_parameters():
            # After one step, Adam's first moment is a tenth of the gradient that it was given.
            moment = (
                safe_get_full_optimizer_state(parameter, "exp_avg")
                if stage
                else trainer.engine.optimizer.state[parameter]["exp_avg"]
            )
            gradients[name] = 10 * moment.cpu()

    # With one row, a second rank has nothing to do, and must not leave the first waiting.
    trainer.step(bundles[:1], examples)
    with torch.no_grad():
        logits, numbers = marked_logits(network, [row for rows in bundles for row in rows], True, trainer.engine)
    trainer.save(out)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(out)
        Card().save(out)
        scores = logits[:, 0].sigmoid().cpu()[numbers.argsort()]
        torch.save({"loss": loss, "gradients": gradients, "scores": scores}, out / "step.pt")


if __name__ == "__main__":
    backbone, trees, out = sys.argv[1], *map(Path, sys.argv[2:])
    with process_group():
        for dtype, precision in ((torch.float32, "fp32"), (torch.bfloat16, "bf16")):
            for stage in range(4):
                take_step(backbone, trees, out / f"zero{stage}-{precision}", stage, dtype)
        take_step(backbone, trees, out / "pairwise", 2, torch.float32, loss="pairwise")
        take_step(backbone, trees, out / "visit_weighted", 2, torch.float32, loss="visit_weighted")
        take_step(backbone, trees, out / "lora", 3, torch.float32, lora_rank=4)
