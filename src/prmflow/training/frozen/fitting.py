"""Training a head: cross-validation over the training problems chooses its layer, readout, penalty and threshold."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, product
from statistics import fmean
from typing import NamedTuple

import torch
import torch.distributed as dist
from sklearn.metrics import roc_auc_score
from torch import Tensor

from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.labels import training_trees
from prmflow.core.progress import Progress, note
from prmflow.model.network import surprise
from prmflow.model.scores import ScoringConfig, Surprise
from prmflow.training.backbone import check_backbone
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.head import Head, export
from prmflow.training.frozen.regression import DesignMatrix, fit, minimise
from prmflow.training.frozen.training_set import FOLDS, LabelledSteps, Terms, TrainingSet, build_examples
from prmflow.training.launch import Job
from prmflow.training.objective import Loss, binary, get_objective
from prmflow.training.parent import base_of

MAX_FACTOR = 4
"""Caps the reweighting, so that a source's few wrong steps cannot outweigh all others."""
CUTS = torch.linspace(-6, 6, 241)
DRIFT = 0.3
"""The scale, in logits, of the shift that scores are expected to have on other data."""
MIN_REAL_SOLUTIONS = 30
"""With fewer model-written solutions than this, wrong or correct, their own threshold would be noise."""

PENALTIES = (0.03, 0.125, 0.5, 2.0, 8.0)
TOKEN_PENALTIES = (0.004, 0.016, 0.06, 0.25)
FINISHED_PENALTIES = (0.01, 0.04, 0.16)
NOISE = 0.002
"""Within this much AUC of the best, the shallowest layer is taken, since it scores fastest."""


class FittedHead(NamedTuple):
    head: Head
    scoring: ScoringConfig
    metrics: Record
    curve: list[float]


class _Candidate(NamedTuple):
    layer: int
    readout: str
    penalty: float
    auc: float
    logits: Tensor
    """Out-of-fold logits, [rows, classes]."""


def train_head(job: Job) -> None:
    """All ranks compute features, and rank 0 fits."""
    params, rank = base_of(job.params), dist.get_rank()
    check_backbone(params)
    store = FeatureStore(job.features, params, job.scoring)
    longest = min(params.max_length, store.context or params.max_length)
    examples = build_examples(training_trees(job.trees), store, params.model_copy(update={"max_length": longest}))
    if rank == 0 and (lost := examples.counts["labels_past_max_length"]):
        note(f"train: {lost} examples lie past train.max_length or the context ({longest}) and are left out")
    if get_objective(params).steps_per_term == 1 and len(targets := examples.own_targets) < 2:
        raise InputError(
            f"All {examples.counts['labels']} training labels are {'right' if all(targets) else 'wrong'} steps, "
            "and a head needs both kinds. Add the other kind, or see whether prepare left its rows out."
        )
    store.fill(dict(islice(examples.parts.items(), rank, None, dist.get_world_size())), None if rank else "train")
    store.unload()
    dist.barrier()
    if rank:
        return

    fitted = fit_head(store, examples, params)
    export(fitted.head, params, job.model)
    store.tokenizer.save_pretrained(job.model)
    fitted.scoring.save(job.model)
    note(
        f"train: the head reads layer {fitted.head.layer} by the readout `{fitted.head.readout}`, with a "
        f"cross-validated step AUC of {fitted.metrics['cross_validated_auc']:.3f}"
    )
    job.write_report(examples.counts, {"last_epoch_loss": fitted.curve[-1]} | fitted.metrics, fitted.curve)


def fit_head(store: FeatureStore, examples: TrainingSet, params: TrainParams) -> FittedHead:
    terms, objective, candidates = _balance_sources(examples.terms), get_objective(params), list[_Candidate]()
    loss, classes = objective.loss, objective.classes
    choices = list(product(store.layers, store.readouts))
    with Progress("choose the head", len(choices), "candidates") as progress:
        for layer, readout in choices:
            penalties = TOKEN_PENALTIES if readout == "tokens" else PENALTIES
            design = _design(store, examples, readout, layer)
            unseen = _out_of_fold(design, terms, examples.folds, penalties, loss, classes)
            del design  # Or two would be in memory at once.
            for penalty, logits in zip(penalties, unseen.unbind(1), strict=True):
                auc = _auc(_scores(examples.of_steps(logits), store.scoring), examples)
                candidates.append(_Candidate(layer, readout, penalty, auc, logits))
            progress.advance()
    best = max(each.auc for each in candidates)
    chosen = min((each for each in candidates if each.auc >= best - NOISE), key=lambda each: (each.layer, -each.auc))

    design = _design(store, examples, chosen.readout, chosen.layer)
    weights, logits, curve = _calibrated(design, terms, chosen.penalty, chosen.logits, loss)
    threshold = robust_threshold(_scores(examples.of_steps(logits), store.scoring), examples.solutions)
    outputs, surprised = [design.on_features(weights)], None
    if following := store.next_tokens(chosen.layer):
        outputs.append(following.weights)
        surprised = Surprise(following.tokens, design.on_surprise(weights).item())
    if has_finished := bool(len(examples.endings.targets)):
        outputs.append(design.on_features(_finished_head(design, examples.endings)))
    metrics: Record = {"layer": chosen.layer, "penalty": chosen.penalty, "cross_validated_auc": chosen.auc}
    for each in sorted(candidates, key=lambda each: (each.readout, each.layer, each.auc)):
        metrics.setdefault("auc_by_readout", {}).setdefault(each.readout, {})[f"layer_{each.layer}"] = each.auc
    head = Head(chosen.layer, chosen.readout, torch.cat(outputs), surprised)
    scoring = replace(
        store.scoring, readout=head.readout, threshold=threshold, has_finished=has_finished, surprise=head.surprise
    )
    return FittedHead(head, scoring, metrics, curve)


def _balance_sources(terms: Terms) -> Terms:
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


def _design(store: FeatureStore, examples: TrainingSet, readout: str, layer: int) -> DesignMatrix:
    features = store.features(examples.parts, readout, layer)
    if not (following := store.next_tokens(layer)):
        return DesignMatrix(features)
    parts = [part.by_token() for own in examples.parts.values() for part in own]
    return DesignMatrix(features, surprise(features @ following.weights.T, parts, following.tokens))


def _finished_head(design: DesignMatrix, endings: Terms) -> Tensor:
    design, own = design.only(endings.rows), replace(endings, rows=torch.arange(len(endings.rows)))
    unseen = _out_of_fold(design, own, own.folds, FINISHED_PENALTIES, binary, 1)
    best = int(own.losses(unseen, binary).sum(0).argmin())
    return _calibrated(design, own, FINISHED_PENALTIES[best], unseen[:, best], binary)[0]


def _out_of_fold(
    design: DesignMatrix, terms: Terms, folds: Tensor, penalties: Sequence[float], loss: Loss, classes: int
) -> Tensor:
    """[rows, penalties, classes], each row from the heads that were fitted without its fold."""
    shares = terms.weights[:, None] * (terms.folds[:, None] != torch.arange(FOLDS))
    heads, _ = fit(design, terms, shares, penalties, loss, classes)
    return design.logits(heads)[torch.arange(len(folds)), folds]


def _calibrated(
    design: DesignMatrix, terms: Terms, penalty: float, unseen: Tensor, loss: Loss
) -> tuple[Tensor, Tensor, list[float]]:
    """The head on all terms, the out-of-fold logits on its scale, and the curve of its fit."""
    heads, curve = fit(design, terms, terms.weights[:, None], [penalty], loss, unseen.shape[1])
    scale, shift = _calibration(unseen, terms, loss)
    weights = heads[0, 0] * scale
    weights[:, -1] += shift
    return weights, unseen * scale + shift, curve


def _calibration(logits: Tensor, terms: Terms, loss: Loss) -> tuple[Tensor, Tensor]:
    """Platt scaling on out-of-fold logits, since the penalty that ranks best leaves a head underconfident."""
    log_scale, shift = torch.zeros((), requires_grad=True), torch.zeros(logits.shape[1], requires_grad=True)

    def objective() -> Tensor:
        losses = terms.losses(logits * log_scale.exp() + shift, loss)
        # Regularised, since perfectly separable labels would drive the scale to infinity.
        return ((losses * terms.weights).sum() + log_scale.square() + shift.square().sum() / 10) / terms.weights.sum()

    minimise(objective, [log_scale, shift])
    return log_scale.detach().exp(), shift.detach()


def _scores(logits: Tensor, scoring: ScoringConfig) -> Tensor:
    if logits.shape[1] == 1:
        return logits[:, 0].sigmoid()
    return 1 - logits.softmax(1)[:, 0] if scoring.neutral == "positive" else logits.softmax(1)[:, 2]


def _auc(scores: Tensor, examples: TrainingSet) -> float:
    """Step AUC within each source, averaged. A solution with an unlocated error counts by its lowest score."""
    steps: dict[int, dict[int, tuple[float, bool]]] = {}
    own = scores.tolist()
    for path, source, has_error, is_located, _ in examples.solutions:
        verdicts = steps.setdefault(source, {})
        if is_located or not has_error:
            verdicts |= {step: (own[step], not (has_error and step == path[-1])) for step in path}
        else:
            verdicts[path[-1]] = (min(own[step] for step in path), False)
    columns = (list(zip(*verdicts.values(), strict=True)) for verdicts in steps.values())
    mixed = [(given, truths) for given, truths in columns if len(set(truths)) == 2]
    aucs = [float(roc_auc_score(truths, given)) for given, truths in mixed]
    return fmean(aucs, [len(truths) for _, truths in mixed]) if mixed else 0.5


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
