"""ZeRO: choosing its stage and offload, DeepSpeed's config for them, and loading a model in shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from prmflow.config.training import Train
from prmflow.inference.gpus import present_gpus
from prmflow.inference.hardware import has_bf16
from prmflow.inference.shape import ModelShape
from prmflow.inference.source import backbone_source
from prmflow.planning.memory import BUCKET_ELEMENTS, GATHERED_ELEMENTS, ZeroConfig
from prmflow.planning.training import TrainingPlan
from prmflow.training.deepspeed_internals import skip_compiling_extensions


def choose_zero_config(params: Train, offload: str) -> ZeroConfig:
    """Each rank plans for its own GPU, which only it can see, and all take the plan that needs the least memory."""
    shape = ModelShape.of_source(backbone_source(params))
    assert shape is not None, "check_backbone has refused any other model"
    own = TrainingPlan(shape, params, offload, present_gpus(), dist.get_world_size(), has_bf16()).plan()
    choices = [own] * dist.get_world_size()
    dist.all_gather_object(choices, own)
    return max(choices, key=lambda zero: (zero.stage, ("none", "optimizer", "all").index(zero.offload)))


def deepspeed_config(params: Train, zero: ZeroConfig, dtype: torch.dtype) -> dict[str, Any]:
    if not torch.cuda.is_available():
        skip_compiling_extensions()
    sharding: dict[str, Any] = {
        "stage": zero.stage,
        "overlap_comm": False,
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "allgather_bucket_size": BUCKET_ELEMENTS,
        "stage3_prefetch_bucket_size": BUCKET_ELEMENTS,
        "stage3_param_persistence_threshold": BUCKET_ELEMENTS // 200,  # Norms and biases are not sharded.
        "sub_group_size": GATHERED_ELEMENTS,
        "stage3_max_live_parameters": GATHERED_ELEMENTS,
        "stage3_max_reuse_distance": GATHERED_ELEMENTS,
    }
    if zero.offload != "none":
        sharding["offload_optimizer"] = {"device": "cpu"}
    if zero.offload == "all":
        sharding["offload_param"] = {"device": "cpu"}
    return {
        # Batches are measured in tokens and cut by the trainer, which also says when accumulation ends.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": params.max_grad_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
        # In bf16, a sum over hundreds of micro-batches is off by a percent or two.
        "data_types": {"grad_accum_dtype": "fp32"},
        # torch's fused AdamW runs on the CPU too, and DeepSpeed's own would have to be compiled.
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": sharding,
    }


@contextmanager
def loading_in_shards(params: Train, zero: ZeroConfig, dtype: torch.dtype) -> Iterator[None]:
    """Under ZeRO-3, a model that is loaded in this block is sharded as it loads, so no rank holds all of it."""
    # transformers keeps only a weak reference to this object.
    config = HfDeepSpeedConfig(deepspeed_config(params, zero, dtype))
    try:
        yield
    finally:
        del config
        unset_hf_deepspeed_config()
