"""Uncertainty over problems. Samples of one problem are not independent, so problems are what is resampled."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

RESAMPLES = 4000


def mean_interval(values: Sequence[float], lowest: float) -> tuple[float, float, float]:
    """The mean of values from `lowest` to 1, and its 95% bootstrap interval."""
    data = np.asarray(values, dtype=float)
    mean = float(data.mean())
    if np.ptp(data) == 0:
        # A bootstrap of equal values has no width. Up to this share of problems could differ and not have shown.
        unseen = 1 - 0.025 ** (1 / len(data))
        return mean, max(mean - unseen, lowest), min(mean + unseen, 1.0)
    result = stats.bootstrap((data,), np.mean, n_resamples=RESAMPLES, batch=200, method="percentile", rng=0)
    return mean, float(result.confidence_interval.low), float(result.confidence_interval.high)


def named_interval(name: str, values: Sequence[float], lowest: float = 0.0) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), mean_interval(values, lowest), strict=True))


def share_interval(name: str, groups: Sequence[Sequence[float]], lowest: float = 0.0) -> dict[str, float]:
    """The mean of all values, which come in a group for each problem."""
    totals = np.array([(sum(group), len(group)) for group in groups if group], dtype=float)
    if np.ptp(means := totals[:, 0] / totals[:, 1]) == 0:
        return named_interval(name, means.tolist(), lowest)
    rng = np.random.default_rng(0)
    sums, sizes = np.array([totals[rng.integers(len(totals), size=len(totals))].sum(0) for _ in range(RESAMPLES)]).T
    low, high = np.percentile(sums / sizes, [2.5, 97.5]).tolist()
    return {name: float(np.divide(*totals.sum(0))), f"{name}_low": low, f"{name}_high": high}


def paired_gain(name: str, outcomes: Sequence[float], baseline: Sequence[float]) -> dict[str, float]:
    return named_interval(name, [own - other for own, other in zip(outcomes, baseline, strict=True)], lowest=-1.0)


def compare(outcomes: Sequence[float], majority: Sequence[float]) -> dict[str, float]:
    """A method's accuracy, and its gain over majority vote on the same problems."""
    gain = paired_gain("gain", outcomes, majority)
    return named_interval("accuracy", outcomes) | (dict.fromkeys(gain, 0.0) if outcomes is majority else gain)


def lower_bound(differences: Sequence[float]) -> float:
    """The mean's one-sided bound at 2.5%, by Student's t: on few problems a bootstrap interval is too narrow."""
    data = np.asarray(differences, dtype=float)
    return float(data.mean() - stats.t.ppf(0.975, len(data) - 1) * data.std(ddof=1) / np.sqrt(len(data)))
