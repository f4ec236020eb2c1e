"""One rank of the memory tests: the most bytes that torch had allocated at once, beside what the formulas say."""

import gc
import json
import sys
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import profile

from prmflow.config.hub import backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.hardware import memory
from prmflow.hardware.shape import ModelShape
from prmflow.model.packing import marked_logits, pack
from prmflow.training import trainer as settings
from prmflow.training.backbone import load_backbone
from prmflow.training.examples import Examples
from prmflow.training.objective import binary
from prmflow.training.rank import process_group
from prmflow.training.trainer import Trainer

RUNS = {
    "stage 0": {"zero_stage": 0, "precision": "fp32"},
    "stage 1": {"zero_stage": 1},
    "stage 2": {"zero_stage": 2},
    "stage 3": {"zero_stage": 3},
    "offloaded": {"zero_stage": 3, "offload": "optimizer"},
    "lora": {"zero_stage": 2, "lora_rank": 4},
    "long": {"zero_stage": 2, "precision": "fp32", "micro_batch_tokens": 2048},
    "checkpointed": {"zero_stage": 2, "precision": "fp32", "micro_batch_tokens": 2048, "gradient_checkpointing": True},
}
PATH_TOKENS = 16


def peak_of(work):
    gc.collect()
    with profile(profile_memory=True) as profiler:
        work()
    changes = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(accumulate(each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns())))


def rows_of(tokens, examples):
    paths = [(number + 2,) * PATH_TOKENS for number in range(tokens // PATH_TOKENS)]
    return pack([(path, [(PATH_TOKENS - 1, examples.add_term(1, 1))]) for path in paths], tokens, branching=True)


def training(backbone, offload="none", **changes):
    params = TrainParams(backbone=backbone, **{"precision": "bf16", "micro_batch_tokens": 32} | changes)
    zero, dtype = (
        settings.choose_zero_config(params, offload),
        torch.bfloat16 if params.precision == "bf16" else torch.float32,
    )
    examples, ranks = Examples(binary, branching=True), dist.get_world_size()
    bundles = [rows_of(params.micro_batch_tokens, examples) for _ in range(ranks)]

    def work():
        with settings.loading_in_shards(params, zero, dtype):
            network = load_backbone(params, dtype)
        trainer = Trainer(network, params, zero, total_steps=10)
        for _ in range(2):  # Adam's state is made at the end of the first.
            trainer.step(bundles, examples)

    shape = ModelShape.of_source(backbone_source(params))
    return peak_of(work), sum(
        memory.training_bytes(shape, params, zero, ranks, params.micro_batch_tokens, dtype.itemsize)
    )


def scoring(backbone, tokens=2048):
    params = TrainParams(backbone=backbone)
    rows = rows_of(tokens, Examples(binary))
    measured = peak_of(torch.no_grad()(lambda: marked_logits(load_backbone(params, torch.float32), rows, True)))
    return measured, memory.scoring_bytes(ModelShape.of_source(backbone_source(params)).as_reward_model(), 4, tokens)


if __name__ == "__main__":
    # About the share of this small model that they are of a real one.
    for module in (memory, settings):
        module.BUCKET_ELEMENTS, module.GATHERED_ELEMENTS = 20_000, 200_000
    with process_group():
        figures = {"scoring": scoring(sys.argv[1])} | {name: training(sys.argv[1], **run) for name, run in RUNS.items()}
        if dist.get_rank() == 0:
            Path(sys.argv[2]).write_text(json.dumps(figures))
