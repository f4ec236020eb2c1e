"""What a score means, and what else it rewards."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from prmflow.evaluation.intervals import named_interval
from prmflow.evaluation.samples import Floats, ProblemSamples, families_of
from prmflow.evaluation.votes import wins
from prmflow.reward.scores import ScoringConfig

BINS = 10


def calibration_errors(
    scores: Sequence[float] | Floats, truths: Sequence[bool] | NDArray[np.bool_]
) -> dict[str, float]:
    """The expected calibration error over bins of equal width, and the Brier score. Both are 0 at best."""
    if not len(scores):
        return {}
    errors = np.subtract(scores, truths)
    bins = np.minimum(np.multiply(scores, BINS).astype(int), BINS - 1)
    return {
        "calibration_error": float(np.abs(np.bincount(bins, errors)).sum() / len(errors)),
        "brier": float(np.mean(errors**2)),
    }


def length_bias(problems: Sequence[ProblemSamples], scoring: ScoringConfig) -> dict[str, float]:
    """How often the solution with fewer steps wins, among two that are both right or both wrong. No bias is 0.5."""
    shares, compared = [], []
    for problem in problems:
        scores, won, pairs = problem.scores(scoring), 0.0, 0
        for alike in (problem.is_scored & problem.correct, problem.is_scored & ~problem.correct):
            for steps in np.unique(problem.steps[alike]):
                short, long = scores[alike & (problem.steps == steps)], scores[alike & (problem.steps > steps)]
                won, pairs = won + wins(short, long), pairs + len(short) * len(long)
        if pairs:
            shares.append(won / pairs)
            compared.append(problem)
    return named_interval("shorter_preferred", shares, families=families_of(compared)) if shares else {}
