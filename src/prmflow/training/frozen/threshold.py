"""Choosing a first-error threshold that transfers to other data, and reweighting labels to that end."""

from dataclasses import replace

import torch
from torch import Tensor

from prmflow.training.frozen.examples import LabelledSteps, Terms

MAX_FACTOR = 4
"""Caps the reweighting, so that a source's few wrong steps cannot outweigh all others."""
CUTS = torch.linspace(-6, 6, 241)
DRIFT = 0.3
"""The scale, in logits, of the shift that scores are expected to have on other data."""
MIN_REAL_SOLUTIONS = 30
"""With fewer model-written solutions than this, wrong or correct, their own threshold would be noise."""


def balance_sources(terms: Terms) -> Terms:
    """Weighs the terms so that wrong steps are as common in each source as in all of them.

    Otherwise a head learns each source's rate from its style, and then shifts all scores of data in a new style.
    """
    is_wrong, sources = terms.targets == 0, terms.sources
    weights, factors = terms.weights, torch.ones_like(terms.weights)
    for kind in (is_wrong, ~is_wrong):
        overall = weights[kind].sum() / weights.sum()
        for source in sources[kind].unique():
            own = sources == source
            factors[own & kind] = overall / (weights[own & kind].sum() / weights[own].sum())
    return replace(terms, weights=weights * factors.clamp(1 / MAX_FACTOR, MAX_FACTOR))


def robust_threshold(scores: Tensor, solutions: list[LabelledSteps]) -> float:
    """The threshold with the best expected F1 under drift. The best one without drift is a noisy spike."""
    scores, found, cleared = scores.clamp(1e-6, 1 - 1e-6), [], []
    for steps, _, has_error, is_located, _ in _real_if_enough(solutions):
        # For each step and each cut, the chance that no step up to it is flagged.
        passes = ((scores[steps].logit().cummin(0).values[:, None] - CUTS) / DRIFT).sigmoid()
        is_named = torch.cat([torch.ones(1, len(CUTS)), passes[:-1]]) - passes
        if not has_error:
            cleared.append(passes[-1])
        else:
            found.append(is_named[-1] if is_located else _where_it_failed(scores[steps]) @ is_named)
    if not found or not cleared:
        return 0.5
    a, b = torch.stack(found).mean(0), torch.stack(cleared).mean(0)
    return CUTS[(a * b / (a + b + 1e-12)).argmax()].sigmoid().item()


def _where_it_failed(scores: Tensor) -> Tensor:
    """The chance that each step is the first error, given that there is one. Flagging any other step is a miss."""
    reached = scores.log().cumsum(0) - scores.log()
    return (reached + (-scores).log1p()).softmax(0)


def _real_if_enough(solutions: list[LabelledSteps]) -> list[LabelledSteps]:
    """Leaves out mutants if it can: their errors are easier than real ones, so their threshold would miss those."""
    real = [each for each in solutions if not each.is_synthetic]
    wrong = sum(each.has_error for each in real)
    return real if min(wrong, len(real) - wrong) >= MIN_REAL_SOLUTIONS else solutions
