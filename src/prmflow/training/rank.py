"""The program that each training process runs: `python -m prmflow.training.rank JOB_FILE`."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from prmflow.core.errors import FAILURE_FILE_VARIABLE, InputError, exit_on_error
from prmflow.core.processes import collect_garbage_rarely
from prmflow.hardware.devices import keep_freed_memory
from prmflow.hardware.gpus import present_gpus
from prmflow.training.launch import Job

TIMEOUT = timedelta(hours=2)
"""Long, since ranks wait while rank 0 loads or saves a large model, or fits a head. NCCL's default is 10 minutes."""


@contextmanager
def process_group() -> Iterator[None]:
    on_gpu = present_gpus().count > 0
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rendezvous = os.environ.get("PRMFLOW_RENDEZVOUS", "env://")  # The latter is torchrun's.
    dist.init_process_group("nccl" if on_gpu else "gloo", rendezvous, rank=rank, world_size=ranks, timeout=TIMEOUT)
    yield
    dist.barrier()
    dist.destroy_process_group()


def train(job: Job) -> None:
    # DeepSpeed takes seconds to import, and a frozen backbone has no use for it.
    if job.params.mode == "frozen":
        from prmflow.training.frozen.fitting import train_head

        train_head(job)
    else:
        from prmflow.training.fine_tuning import fine_tune

        fine_tune(job)


def _memory_advice(job: Job) -> str:
    """Advice after running out of memory, naming only the settings that are not yet in use."""
    params = job.params
    savings = {
        "turn on train.gradient_checkpointing": not params.gradient_checkpointing,
        "set train.zero_stage to 3": params.zero_stage != 3,
        "set runtime.offload to all, under ZeRO-3": job.offload != "all",
        "lower train.micro_batch_tokens": params.micro_batch_tokens > 1,
        "set train.lora_rank": not params.lora_rank,
    }
    untried = [saving for saving in savings if savings[saving] and params.mode == "fine_tune"]
    return f"See whether another program holds some, or {', or '.join([*untried, 'lower train.max_length'])}."


if __name__ == "__main__":
    keep_freed_memory()
    if not present_gpus().count:  # On a GPU, a tensor in a cycle would hold scarce memory for longer.
        collect_garbage_rarely()
    # DeepSpeed calls collectives by names that torch has deprecated, and ZeRO would warn of that at every step.
    warnings.filterwarnings("ignore", "`torch.distributed.", FutureWarning)
    job = Job.model_validate_json(Path(sys.argv[1]).read_bytes())
    job.params = job.params.in_workspace(job.workspace)
    os.environ[FAILURE_FILE_VARIABLE] = str(job.failure(os.environ["RANK"]))
    with exit_on_error(), process_group():
        try:
            train(job)
        except torch.OutOfMemoryError as error:
            raise InputError(f"A GPU ran out of memory in training. {_memory_advice(job)} {error}") from None
