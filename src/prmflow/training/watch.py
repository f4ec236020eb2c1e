"""Fine-tuning's figures, written as they come into a folder that someone watches. They never shape the model."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from prmflow.core.errors import InputError
from prmflow.core.tree import read_trees

if TYPE_CHECKING:
    from prmflow.model.packing import Bundle
    from prmflow.training.examples import Examples
    from prmflow.training.trainer import Trainer

CURVE, HELD_OUT = "curve.jsonl", "held_out.jsonl"
EVALUATIONS = 10
HELD_OUT_SHARE = 0.015
"""Of all the tokens that are trained on. A forward pass costs a third of a step, so this adds about 5% to the time."""
FEWEST_PROBLEMS, MOST_PROBLEMS = 8, 256


def tokens_in(bundles: "Sequence[Bundle]") -> int:
    return sum(len(row) for rows in bundles for row in rows)


class Watch:
    """Every rank must make each call."""

    def __init__(
        self, folder: Path, title: str, trainer: "Trainer", steps: "Sequence[Sequence[Bundle]]", is_main: bool
    ) -> None:
        self._folder, self._title, self._trainer, self._steps, self._is_main = folder, title, trainer, steps, is_main
        self._held_out: Examples | None = None

    def hold_out(self, build: "Callable[..., Examples]", has_endings: bool) -> None:
        """There is no held-out loss if the folder has no labels that this loss can use."""
        with suppress(InputError):
            examples = build(read_trees(self._folder / HELD_OUT))
            budget, sizes = HELD_OUT_SHARE * sum(map(tokens_in, self._steps)), map(tokens_in, examples.problems)
            count = max(FEWEST_PROBLEMS, sum(total <= budget for total in accumulate(sizes)))
            self._held_out = replace(examples, problems=examples.problems[:count])
            self._held_out.has_endings = has_endings  # It says which of the model's outputs are which.

    def record(self, step: int, loss: float, learning_rate: float, seconds: float) -> None:
        """`step` counts from 1."""
        figures = {"loss": loss, "learning_rate": learning_rate, "grad_norm": self._trainer.grad_norm}
        figures["tokens_per_second"] = tokens_in(self._steps[step - 1]) / seconds
        if self._held_out and (step in (1, len(self._steps)) or step % ceil(len(self._steps) / EVALUATIONS) == 0):
            figures["held_out_loss"] = self._trainer.loss_on(self._held_out)
        if self._is_main:
            named = {f"{self._title}/{name}": value for name, value in figures.items() if value is not None}
            with suppress(OSError), (self._folder / CURVE).open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, "time": time.time(), "figures": named}) + "\n")
