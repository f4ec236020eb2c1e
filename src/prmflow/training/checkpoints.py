"""Saving a training's state as it goes, and resuming from it. Every rank must make each call."""

import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from prmflow.files import read_json, remove, write_json
from prmflow.planning.memory import Zero
from prmflow.progress import beat

STATE_FILE = "state.json"


class Checkpoints:
    def __init__(self, engine: Any, zero: Zero, folder: Path, seconds: float) -> None:
        # The optimizer's state is sharded by rank and by stage, and has the precision of its weights.
        self._folder = folder / f"{dist.get_world_size()}-ranks-{engine.module.dtype}-zero{zero.stage}-{zero.offload}"
        self._engine, self._seconds, self._saved_at = engine, seconds, time.monotonic()

    def resume(self) -> list[float]:
        """Returns the loss of each step that is already done."""
        if not (self._folder / STATE_FILE).exists():
            return []
        losses: list[float] = read_json(self._folder / STATE_FILE)["losses"]
        self._engine.load_checkpoint(str(self._folder), _tag(losses))
        return losses

    def save_if_due(self, losses: list[float]) -> None:
        is_due = torch.tensor(int(time.monotonic() - self._saved_at >= self._seconds), device=self._engine.device)
        dist.broadcast(is_due, src=0)
        if not is_due:
            return
        self._engine.save_checkpoint(str(self._folder), _tag(losses), save_latest=False)
        dist.barrier()
        if dist.get_rank() == 0:
            # Until this file names the new checkpoint, the one before stays whole.
            write_json(self._folder / STATE_FILE, {"losses": losses})
            for old in set(self._folder.glob("step-*")) - {self._folder / _tag(losses)}:
                remove(old)
        dist.barrier()
        beat()
        self._saved_at = time.monotonic()


def _tag(losses: list[float]) -> str:
    return f"step-{len(losses)}"
