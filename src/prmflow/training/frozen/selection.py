"""Choosing a head's layer, readout, penalty and threshold, by cross-validation over the training problems."""

from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from prmflow.config.training import Train
from prmflow.core.files import Record
from prmflow.core.progress import Progress
from prmflow.reward.scores import ScoringConfig
from prmflow.training.frozen.examples import FOLDS, Examples
from prmflow.training.frozen.regression import DesignMatrix, fit, logits_of, minimise, term_losses
from prmflow.training.frozen.scorer import Head
from prmflow.training.frozen.store import FeatureStore, read_out
from prmflow.training.frozen.threshold import balance_sources, robust_threshold
from prmflow.training.losses import Loss
from prmflow.training.objective import get_objective

PENALTIES = (0.03, 0.125, 0.5, 2.0, 8.0)
NOISE = 0.002
"""Within this much AUC of the best, the shallowest layer is taken, since it scores fastest."""


@dataclass(frozen=True)
class FittedHead:
    head: Head
    scoring: ScoringConfig
    metrics: Record
    curve: list[float]


@dataclass(frozen=True)
class _Candidate:
    layer: int
    readout: str
    penalty: float
    auc: float
    logits: Tensor
    """Out-of-fold logits, [rows, classes]."""


def fit_head(store: FeatureStore, examples: Examples, params: Train, only: tuple[int, str] | None = None) -> FittedHead:
    """`only` is the layer and the readout to use, in place of a search."""
    examples = balance_sources(examples)
    features, objective = store.features(examples.steps), get_objective(params)
    loss, classes, candidates = objective.loss, objective.classes, list[_Candidate]()
    shares = examples.weights[:, None] * (examples.folds[examples.terms[:, :1]] != torch.arange(FOLDS))
    choices = [only] if only else list(product(store.layers, store.readouts))
    with Progress("choose the head", len(choices), "candidates") as progress:
        for layer, readout in choices:
            rows = DesignMatrix(read_out(features, readout, store.layers.index(layer))).rows
            heads, _ = fit(rows, examples, shares, PENALTIES, loss, classes)
            unseen = logits_of(rows, heads)[torch.arange(len(rows)), examples.folds]
            for penalty, logits in zip(PENALTIES, unseen.unbind(1), strict=True):
                candidates.append(
                    _Candidate(layer, readout, penalty, _auc(_scores(logits, store.scoring), examples), logits)
                )
            progress.advance()
    best = max(each.auc for each in candidates)
    chosen = min((each for each in candidates if each.auc >= best - NOISE), key=lambda each: (each.layer, -each.auc))

    design = DesignMatrix(read_out(features, chosen.readout, store.layers.index(chosen.layer)))
    heads, curve = fit(design.rows, examples, examples.weights[:, None], [chosen.penalty], loss, classes)
    scale, shift = _calibration(chosen.logits, examples, loss)
    weights = heads[0, 0] * scale
    weights[:, -1] += shift
    threshold = robust_threshold(_scores(chosen.logits * scale + shift, store.scoring), examples)
    metrics: Record = {"layer": chosen.layer, "penalty": chosen.penalty, "cross_validated_auc": chosen.auc}
    for each in sorted(candidates, key=lambda each: (each.readout, each.layer, each.auc)):
        metrics.setdefault("auc_by_readout", {}).setdefault(each.readout, {})[f"layer_{each.layer}"] = each.auc
    scoring = replace(store.scoring, readout=chosen.readout, threshold=threshold)
    return FittedHead(Head(chosen.layer, chosen.readout, design.on_features(weights)), scoring, metrics, curve)


def _scores(logits: Tensor, scoring: ScoringConfig) -> Tensor:
    if logits.shape[1] == 1:
        return logits[:, 0].sigmoid()
    return 1 - logits.softmax(1)[:, 0] if scoring.neutral == "positive" else logits.softmax(1)[:, 2]


def _auc(scores: Tensor, examples: Examples) -> float:
    """Step AUC within each source, averaged. A solution with an unlocated error counts by its lowest score."""
    steps: dict[int, dict[int, tuple[float, bool]]] = {}
    own, sources = scores.tolist(), examples.sources.tolist()
    for rows, has_error, is_located, _ in examples.solutions:
        verdicts = steps.setdefault(sources[rows[0]], {})
        if is_located or not has_error:
            verdicts |= {row: (own[row], not (has_error and row == rows[-1])) for row in rows}
        else:
            verdicts[rows[-1]] = (min(own[row] for row in rows), False)
    columns = (list(zip(*verdicts.values(), strict=True)) for verdicts in steps.values())
    mixed = [(given, truths) for given, truths in columns if len(set(truths)) == 2]
    aucs = [float(roc_auc_score(truths, given)) for given, truths in mixed]
    return fmean(aucs, [len(truths) for _, truths in mixed]) if mixed else 0.5


def _calibration(logits: Tensor, examples: Examples, loss: Loss) -> tuple[Tensor, Tensor]:
    """Platt scaling on out-of-fold logits, since the penalty that ranks best leaves a head underconfident."""
    log_scale, shift = torch.zeros((), requires_grad=True), torch.zeros(logits.shape[1], requires_grad=True)

    def objective() -> Tensor:
        losses = term_losses(logits * log_scale.exp() + shift, examples, loss)
        # Regularised, since perfectly separable labels would drive the scale to infinity.
        return (
            (losses * examples.weights).sum() + log_scale.square() + shift.square().sum() / 10
        ) / examples.weights.sum()

    minimise(objective, [log_scale, shift])
    return log_scale.detach().exp(), shift.detach()
