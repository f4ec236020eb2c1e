"""A first-error threshold that is meant to hold on other data."""

import torch
from torch import Tensor

from prmflow.training.frozen.examples import Examples

CUTS = torch.linspace(-6, 6, 241)
DRIFT = 0.3
"""The scale, in logits, of the shift that scores are expected to have on other data."""


def steady_threshold(scores: Tensor, examples: Examples) -> float:
    """The cut with the best F1 when scores drift. The best cut for the scores as they are is a spike among many."""
    logits, found, cleared = scores.logit(1e-6), [], []
    for rows, has_error, is_located in examples.solutions:
        own = logits[rows]
        passes = ((own.min() - CUTS) / DRIFT).sigmoid()
        if not has_error:
            cleared.append(passes)
        elif is_located and len(rows) > 1:
            found.append(((own[:-1].min() - CUTS) / DRIFT).sigmoid() - passes)
        else:
            found.append(1 - passes)
    if not found or not cleared:
        return 0.5
    a, b = torch.stack(found).mean(0), torch.stack(cleared).mean(0)
    return CUTS[(a * b / (a + b + 1e-12)).argmax()].sigmoid().item()
