"""Fitting linear heads under any of the losses. Many are fitted at once, since they share each pass over the rows."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import Self

import torch
from torch import Tensor

from prmflow.core.progress import beat
from prmflow.training.frozen.training_set import Terms
from prmflow.training.objective import Loss

ITERATIONS = 60
BIAS_SCALE = 5.0
"""The bias is one weight among thousands, and would be the slowest to settle."""
ROWS_FOR_COVARIANCE = 20_000
SURPRISE_SCALE = 8.0
"""It is one feature beside thousands, and the penalty that those need would leave it next to no weight."""


class DesignMatrix:
    """Standardised features, then each row's surprise, and a constant in the last column.

    vLLM loads no bias for some backbones, so the bias rides on the combination of features that varies least.
    """

    def __init__(self, features: Tensor, surprise: Tensor | None = None) -> None:
        """Overwrites `features`, which with a row for each token may fill much of the memory."""
        self._scales = features.std(0, correction=0).clamp(min=1e-4)
        scaled = features.div_(self._scales)
        self._means = scaled.mean(0)
        centred = scaled[:: len(scaled) // ROWS_FOR_COVARIANCE + 1] - self._means
        covariance = centred.T @ centred / len(centred) + 0.1 * torch.eye(len(self._means))
        direction = torch.linalg.solve(covariance, self._means)
        self._constant = direction / (direction @ self._means).clamp(min=1e-6)
        self._ones = scaled @ self._constant
        self._rows = scaled.addr_(self._ones, self._means, alpha=-1)
        self._surprise = torch.zeros(len(features)) if surprise is None else surprise
        self._surprise_scale = SURPRISE_SCALE / self._surprise.std(correction=0).clamp(min=1e-4)

    @property
    def width(self) -> int:
        return len(self._means) + 2

    def only(self, rows: Tensor) -> Self:
        """Some rows, without their surprise."""
        part = copy(self)
        part._rows, part._ones, part._surprise = self._rows[rows], self._ones[rows], torch.zeros(len(rows))
        return part

    def logits(self, heads: Tensor) -> Tensor:
        """[rows, ..., classes], for heads of [..., classes, width]."""
        flat = heads.flatten(0, -2)
        logits: Tensor = self._rows @ flat[:, :-2].T + self._ones[:, None] * flat[:, -1]
        logits = logits + self._surprise[:, None] * self.on_surprise(flat)
        return logits.view(-1, *heads.shape[:-1])

    def on_features(self, heads: Tensor) -> Tensor:
        """Converts `heads`, which apply to this matrix, into equivalent weights on the raw features."""
        weights, bias = heads[..., :-2], heads[..., -1]
        on_features: Tensor = (weights + (bias - weights @ self._means)[..., None] * self._constant) / self._scales
        return on_features

    def on_surprise(self, heads: Tensor) -> Tensor:
        return heads[..., -2] * self._surprise_scale


def fit(
    design: DesignMatrix, terms: Terms, shares: Tensor, penalties: Sequence[float], loss: Loss, classes: int
) -> tuple[Tensor, list[float]]:
    """Fits a head for each column of term weights in `shares`, under each L2 penalty.

    Returns the heads as [columns, penalties, classes, width], and the curve of their summed objective.
    """
    shares, penalty = shares / shares.sum(0).clamp(min=1e-12), torch.tensor(penalties)[:, None, None]
    # Heads with large and small penalties converge together only if they are scaled to similar curvature.
    scales = (penalty + 0.3).rsqrt().repeat(1, 1, design.width)
    scales[..., -1] = BIAS_SCALE
    unscaled = torch.zeros(shares.shape[1], len(penalties), classes, design.width)
    # From a bias of 0, a group of many rows would start as all but certainly wrong.
    unscaled[..., -1] = math.log(len(terms.rows) / (terms.arity * len(terms.targets))) / BIAS_SCALE
    unscaled.requires_grad_()

    def objective() -> Tensor:
        heads = unscaled * scales
        losses = terms.losses(design.logits(heads), loss)
        return (losses * shares[:, :, None]).sum() + (penalty * heads[..., :-1].square()).sum() / 2

    curve = minimise(objective, [unscaled])
    return (unscaled * scales).detach(), curve


def minimise(objective: Callable[[], Tensor], parameters: list[Tensor]) -> list[float]:
    """Runs L-BFGS, which suits these smooth objectives. Returns the best value after each evaluation."""
    optimizer = torch.optim.LBFGS(parameters, max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")
    curve: list[float] = []

    def closure() -> Tensor:
        beat()
        optimizer.zero_grad()
        (value := objective()).backward()
        curve.append(min([value.item(), *curve[-1:]]))
        return value

    optimizer.step(closure)
    return curve
