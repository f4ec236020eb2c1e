"""Choosing a first-error threshold that transfers to other data, and reweighting labels to that end."""

from dataclasses import replace

import torch
from torch import Tensor

from prmflow.training.frozen.examples import Examples, LabelledRows

MAX_FACTOR = 4
"""Caps the reweighting, so that a source's few wrong steps cannot outweigh all others."""
CUTS = torch.linspace(-6, 6, 241)
DRIFT = 0.3
"""The scale, in logits, of the shift that scores are expected to have on other data."""
MIN_REAL_SOLUTIONS = 30
"""With fewer model-written solutions than this, wrong or correct, their own threshold would be noise."""


def balance_sources(examples: Examples) -> Examples:
    """Weighs the terms so that wrong steps are as common in each source as in all of them.

    Otherwise a head learns each source's rate from its style, and then shifts all scores of data in a new style.
    """
    is_wrong, sources = examples.targets == 0, examples.sources[examples.terms[:, 0]]
    weights, factors = examples.weights, torch.ones_like(examples.weights)
    for kind in (is_wrong, ~is_wrong):
        overall = weights[kind].sum() / weights.sum()
        for source in sources[kind].unique():
            own = sources == source
            factors[own & kind] = overall / (weights[own & kind].sum() / weights[own].sum())
    return replace(examples, weights=weights * factors.clamp(1 / MAX_FACTOR, MAX_FACTOR))


def robust_threshold(scores: Tensor, examples: Examples) -> float:
    """The threshold with the best expected F1 under drift. The best one without drift is a noisy spike."""
    logits, found, cleared = scores.logit(1e-6), [], []
    for rows, has_error, is_located, _ in _real_if_enough(examples.solutions):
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


def _real_if_enough(solutions: list[LabelledRows]) -> list[LabelledRows]:
    """Leaves out mutants if it can: their errors are easier than real ones, so their threshold would miss those."""
    real = [each for each in solutions if not each.is_synthetic]
    wrong = sum(each.has_error for each in real)
    return real if min(wrong, len(real) - wrong) >= MIN_REAL_SOLUTIONS else solutions
