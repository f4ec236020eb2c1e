"""Saving training checkpoints and resuming from them. Every rank must make each call."""

import time
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
import torch.distributed as dist

from prmflow.core.errors import InputError
from prmflow.core.files import flush_to_disk, read_json, remove, write_json
from prmflow.core.progress import beat, note
from prmflow.hardware.memory import ZeroConfig
from prmflow.training.deepspeed_internals import checkpoint_files

STATE_FILE = "state.json"


class Checkpoints:
    """The last two are kept, so a damaged one costs only the steps since the one before."""

    def __init__(self, engine: Any, zero: ZeroConfig, folder: Path, seconds: float) -> None:
        # The optimizer's state is sharded by rank and by stage, and has the precision of its weights.
        self._folder = folder / f"{dist.get_world_size()}-ranks-{engine.module.dtype}-zero{zero.stage}-{zero.offload}"
        self._engine, self._seconds, self._saved_at = engine, seconds, time.monotonic()
        self._latest = 0
        """The step of the last checkpoint that is known to be intact."""

    def resume(self) -> list[float]:
        """Returns the loss of each step that is already done."""
        steps = [int(each.name.removeprefix("step-")) for each in self._folder.glob("step-*")]
        for step in sorted(steps, reverse=True):
            if (losses := self._losses_up_to(step)) and self._is_intact(step):
                self._engine.load_checkpoint(str(self._folder), self._step_folder(step).name)
                self._latest = step
                return losses
        return []

    def save_if_due(self, losses: list[float]) -> None:
        is_due = torch.tensor(int(time.monotonic() - self._saved_at >= self._seconds), device=self._engine.device)
        dist.broadcast(is_due, src=0)
        if not is_due:
            return
        step = len(losses)
        if dist.get_rank() == 0:  # Deleted first, so that the disk never holds three checkpoints.
            for old in set(self._folder.glob("step-*")) - {self._step_folder(self._latest)}:
                remove(old)
        dist.barrier()
        self._engine.save_checkpoint(str(self._folder), self._step_folder(step).name, save_latest=False)
        for file in self._own_files(step):
            flush_to_disk(file)
        dist.barrier()
        if dist.get_rank() == 0:
            for file in self._state_files(step):
                write_json(file, {"losses": losses})
        dist.barrier()
        beat()
        self._latest, self._saved_at = step, time.monotonic()

    def _losses_up_to(self, step: int) -> list[float]:
        """The losses stored with a checkpoint, or an empty list if it was not saved completely."""
        for file in filter(Path.exists, self._state_files(step)):
            try:
                losses: list[float] = read_json(file)["losses"]
            except InputError:
                _warn(f"{file} is damaged, and is passed over.")
                continue
            if len(losses) >= step:
                return losses[:step]
        return []

    def _is_intact(self, step: int) -> bool:
        """Checked before any rank loads, since one that failed halfway would leave the others waiting."""
        by_rank: list[list[Path]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(by_rank, [file for file in self._own_files(step) if not _passes_checksums(file)])
        damaged = [file for own in by_rank for file in own]
        for file in damaged:
            _warn(f"{file} is damaged or missing, so training does not resume from step {step}.")
        beat()
        return not damaged

    def _own_files(self, step: int) -> list[Path]:
        return checkpoint_files(self._engine, self._folder, self._step_folder(step).name)

    def _state_files(self, step: int) -> list[Path]:
        """Two copies of the losses so far. They are written last, so either shows that the checkpoint is complete."""
        return [self._step_folder(step) / STATE_FILE, self._folder / STATE_FILE]

    def _step_folder(self, step: int) -> Path:
        return self._folder / f"step-{step}"


def _passes_checksums(file: Path) -> bool:
    """torch saves a zip archive, and does not verify its checksums when it loads one."""
    try:
        with ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception:  # What zipfile raises depends on where the damage is.
        return False


def _warn(message: str) -> None:
    if dist.get_rank() == 0:
        note(f"warning: {message}")
