"""Starting the training processes, and collecting what they made."""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pydantic import BaseModel

from prmflow.config.training import Train
from prmflow.errors import InputError, RunError
from prmflow.files import Record, read_json, staged
from prmflow.processes import supervised
from prmflow.reward.card import Card


class Job(BaseModel):
    params: Train
    trees: list[Path]
    model: Path
    report: Path
    card: Card
    as_language_model: bool = False


def train_model(params: Train, trees: list[Path], folder: Path, processes: int | None, card: Card) -> Record:
    """Trains on `trees` as `card` lays them out, and returns the run's `metrics` and its loss `curve`."""
    # Beside the model, since the system's temporary folder may have no room for a tuned backbone.
    with staged(folder) as draft, tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        report, tuned, tuning = Path(scratch) / "report.json", Path(scratch) / "tuned", {}
        if params.tune_epochs:
            rate = params.tune_learning_rate
            own = params.model_copy(
                update={"epochs": params.tune_epochs, "learning_rate": rate, "head_learning_rate": rate}
            )
            job = Job(
                params=own,
                trees=trees,
                model=tuned,
                report=report,
                card=Card(keeps_indentation=card.keeps_indentation),
                as_language_model=True,
            )
            tuning = {"tuning": _run(job, processes)["metrics"]}
            params = params.model_copy(update={"backbone": str(tuned)})
        result = _run(Job(params=params, trees=trees, model=draft, report=report, card=card), processes)
        return result | {"metrics": result["metrics"] | tuning}


def _run(job: Job, processes: int | None) -> Record:
    status = run_ranks([sys.executable, "-m", "prmflow.training.rank", job.model_dump_json()], processes)
    report = read_json(job.report) if job.report.exists() else {}
    if "error" in report:
        raise InputError(report["error"])
    if status != 0:
        raise RunError(
            f"A training process ended with status {status}; its output is above. If memory ran out, lower "
            "train.micro_batch_tokens, turn on train.gradient_checkpointing or raise train.zero_stage."
        )
    return report


def run_ranks(command: Sequence[str], processes: int | None) -> int:
    """Runs `command` once for each rank. Returns 0, or the status of the first to fail, which ends the others.

    The ranks meet through a file: torchrun's rendezvous would listen on every network interface.
    """
    import torch

    gpus = torch.cuda.device_count()
    ranks = processes or max(gpus, 1)
    if 0 < gpus < ranks:
        raise InputError(f"runtime.processes is {ranks}, and this machine has {gpus} GPUs. Lower it, or make it null.")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    defaults["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // ranks))
    if not gpus:
        defaults["DS_ACCELERATOR"] = "cpu"
    with ExitStack() as stack:
        meeting_place = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "rendezvous"
        env = defaults | dict(os.environ) | {"WORLD_SIZE": str(ranks), "PRMFLOW_RENDEZVOUS": f"file://{meeting_place}"}
        children = [
            stack.enter_context(supervised(command, env=env | {"RANK": rank, "LOCAL_RANK": rank}, stdout=2))
            for rank in map(str, range(ranks))
        ]
        while True:
            statuses = [child.poll() for child in children]
            if any(statuses) or None not in statuses:
                return next(filter(None, statuses), 0)
            time.sleep(0.1)
