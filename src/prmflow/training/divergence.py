"""Detecting diverged training, by comparing its loss with that of a uniform guess."""

import math
from dataclasses import dataclass

from prmflow.core.errors import InputError
from prmflow.core.progress import note

DIVERGED_FACTOR = 100
"""A multiple of a guess's loss. It means logits near 70 on the wrong side, which no hard batch explains."""
WORSE_THAN_A_GUESS = 1.5
"""The multiple, over a whole epoch, that earns a warning. Labels with nothing to learn stay near 1."""


@dataclass(frozen=True)
class Divergence:
    classes: int
    """What a guess chooses among: right and wrong, the three classes, or the vocabulary."""
    rates: str
    """The parameters that set the learning rate."""

    @property
    def guess(self) -> float:
        return math.log(self.classes)

    def check_step(self, step: int, loss: float) -> None:
        if loss <= DIVERGED_FACTOR * self.guess:  # False for NaN.
            return
        if step == 1:
            raise InputError(
                f"The loss is {loss:.3g} before anything is learnt. Check the weights of train.backbone, or set "
                "train.precision to fp32."
            )
        raise InputError(
            f"Training has diverged: the loss is {loss:.3g} at step {step}, where guessing gives {self.guess:.2f}. "
            f"Lower {self.rates}."
        )

    def warn_of_last_epoch(self, loss: float) -> None:
        if loss > WORSE_THAN_A_GUESS * self.guess:
            note(
                f"warning: the loss of the last epoch is {loss:.2f}, where guessing gives {self.guess:.2f}. "
                f"Lower {self.rates}."
            )
