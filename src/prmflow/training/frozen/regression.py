"""Fitting linear heads under any of the losses. Many are fitted at once, since they share each pass over the rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prmflow.core.progress import beat
from prmflow.training.frozen.examples import Examples
from prmflow.training.losses import Loss

ITERATIONS = 60
BIAS_SCALE = 5.0
"""The bias is one weight among thousands, and would be the slowest to settle."""


class DesignMatrix:
    """Standardised features, and a constant in the last column.

    vLLM loads no bias for some backbones, so the bias rides on the combination of features that varies least.
    """

    def __init__(self, features: Tensor) -> None:
        self._scales = features.std(0, correction=0).clamp(min=1e-4)
        scaled = features / self._scales
        self._means = scaled.mean(0)
        centred = scaled - self._means
        covariance = centred.T @ centred / len(centred) + 0.1 * torch.eye(len(self._means))
        direction = torch.linalg.solve(covariance, self._means)
        self._constant = direction / (direction @ self._means).clamp(min=1e-6)
        constant = (scaled @ self._constant)[:, None]
        self.rows = torch.cat([scaled - constant * self._means, constant], 1)

    def on_features(self, heads: Tensor) -> Tensor:
        """Converts `heads`, which apply to `rows`, into equivalent weights on the raw features."""
        weights, bias = heads[..., :-1], heads[..., -1]
        on_features: Tensor = (weights + (bias - weights @ self._means)[..., None] * self._constant) / self._scales
        return on_features


def fit(
    rows: Tensor, examples: Examples, shares: Tensor, penalties: Sequence[float], loss: Loss, classes: int
) -> tuple[Tensor, list[float]]:
    """Fits a head for each column of term weights in `shares`, under each L2 penalty.

    Returns the heads as [columns, penalties, classes, row width], and the curve of their summed objective.
    """
    shares, penalty = shares / shares.sum(0).clamp(min=1e-12), torch.tensor(penalties)[:, None, None]
    # Heads with large and small penalties converge together only if they are scaled to similar curvature.
    scales = (penalty + 0.3).rsqrt().repeat(1, 1, rows.shape[1])
    scales[..., -1] = BIAS_SCALE
    unscaled = torch.zeros(shares.shape[1], len(penalties), classes, rows.shape[1], requires_grad=True)

    def objective() -> Tensor:
        heads = unscaled * scales
        losses = term_losses(logits_of(rows, heads), examples, loss)
        return (losses * shares[:, :, None]).sum() + (penalty * heads[..., :-1].square()).sum() / 2

    curve = minimise(objective, [unscaled])
    return (unscaled * scales).detach(), curve


def logits_of(rows: Tensor, heads: Tensor) -> Tensor:
    """[rows, ..., classes], for heads of [..., classes, row width]."""
    return (rows @ heads.flatten(0, -2).T).view(len(rows), *heads.shape[:-1])


def term_losses(logits: Tensor, examples: Examples, loss: Loss) -> Tensor:
    """Maps logits [rows, ..., classes] to losses [terms, ...]."""
    own = logits[examples.terms].movedim(1, -2)
    shape = own.shape[:-2]
    return loss(own.flatten(0, -3), examples.targets.repeat_interleave(shape[1:].numel())).view(shape)


def minimise(objective: Callable[[], Tensor], parameters: list[Tensor]) -> list[float]:
    """Runs L-BFGS, which suits these smooth convex objectives. Returns the best value after each evaluation."""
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
