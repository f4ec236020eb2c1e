"""How well a model finds the first wrong step, by ProcessBench's measure (Zheng et al., 2024)."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from prmflow.core.files import Record
from prmflow.evaluation.cases import Case
from prmflow.evaluation.diagnostics import calibration_errors
from prmflow.evaluation.step_metrics import STEP_METRICS, harmonic_mean, hits, scored_steps
from prmflow.reward.scores import ScoringConfig


def measure_first_errors(cases: Sequence[Case], scoring: ScoringConfig) -> Record:
    (wrong, found), (sound, cleared) = hits(cases, scoring).sum(0).tolist()
    problems = len({case.id for case in cases})
    figures = {"problems": problems, "solutions": len(cases), "with_error": int(wrong), "threshold": scoring.threshold}
    if past_context := sum(case.is_past_context for case in cases):
        figures["past_context"] = past_context
    if wrong:
        figures["error_accuracy"] = found / wrong
    if sound:
        figures["correct_accuracy"] = cleared / sound
    for name, metric in STEP_METRICS.items():
        if statistic := metric(cases, scoring):
            figures |= statistic.interval(name)

    _, scores, truths = zip(*scored_steps(cases, scoring), strict=True)
    figures["steps"] = len(scores)
    figures["step_accuracy"] = fmean(np.greater_equal(scores, scoring.threshold) == truths)
    figures["majority_class_accuracy"] = max(fmean(truths), 1 - fmean(truths))
    return figures | calibration_errors(scores, truths)


def first_error_threshold(cases: Iterable[Case], scoring: ScoringConfig) -> float | None:
    errors, sound = [], []
    for case in cases:
        scores = scoring.step_scores(case.probabilities)
        if case.first_error < 0:
            sound.append(min(scores))
        else:
            errors.append((scores[case.first_error], min(scores[: case.first_error], default=np.inf)))
    return best_threshold(errors, sound)


def best_threshold(errors: Sequence[tuple[float, float]], sound: Sequence[float]) -> float | None:
    """The cut with the best F1. An error (low, high) is found by low < cut <= high; a sound solution, given as its
    lowest score, is cleared by a cut up to that. None without both kinds."""
    levels = np.unique([level for level in (*np.ravel(errors), *sound) if level < np.inf])
    if not errors or not sound or len(levels) < 2:
        return None
    cuts = (levels[:-1] + levels[1:]) / 2
    lows, highs = np.sort([low for low, _ in errors]), np.sort([max(low, high) for low, high in errors])
    found = (lows.searchsorted(cuts) - highs.searchsorted(cuts)) / len(errors)
    return float(cuts[np.argmax(harmonic_mean(found, 1 - np.sort(sound).searchsorted(cuts) / len(sound)))])
