"""The program that each training process runs: `python -m prmflow.training.rank JOB_FILE`."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from prmflow.errors import FAILURE_FILE_VARIABLE, exit_on_error
from prmflow.models.hardware import keep_freed_memory
from prmflow.training.launch import Job


@contextmanager
def process_group() -> Iterator[None]:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rendezvous = os.environ.get("PRMFLOW_RENDEZVOUS", "env://")  # The latter is torchrun's.
    dist.init_process_group("nccl" if on_gpu else "gloo", rendezvous, rank=rank, world_size=ranks)
    yield
    dist.barrier()
    dist.destroy_process_group()


def train(job: Job) -> None:
    # DeepSpeed takes seconds to import, and a frozen backbone has no use for it.
    if job.params.mode == "frozen":
        from prmflow.training.frozen.stage import train_head

        train_head(job)
    else:
        from prmflow.training.fine_tuning import fine_tune

        fine_tune(job)


if __name__ == "__main__":
    keep_freed_memory()
    # DeepSpeed calls collectives by names that torch has deprecated, and ZeRO would warn of that at every step.
    warnings.filterwarnings("ignore", "`torch.distributed.", FutureWarning)
    job = Job.model_validate_json(Path(sys.argv[1]).read_bytes())
    os.chdir(job.cwd)
    os.environ[FAILURE_FILE_VARIABLE] = str(job.failure(os.environ["RANK"]))
    with exit_on_error(), process_group():
        train(job)
