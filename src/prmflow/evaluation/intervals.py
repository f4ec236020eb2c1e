"""Uncertainty over problems.

Samples of one problem are not independent, and neither are problems of one family, which share a wording or a group.
So families are what is resampled. Where none are given, each problem is its own.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import stats

RESAMPLES = 4000

Families = Sequence[str] | None
"""One for each problem."""


def mean_interval(values: Sequence[float], lowest: float, families: Families = None) -> tuple[float, float, float]:
    """The mean of values from `lowest` to 1, and its 95% bootstrap interval."""
    return _interval(*_by_family(values, [1] * len(values), families), lowest)


def named_interval(
    name: str, values: Sequence[float], lowest: float = 0.0, families: Families = None
) -> dict[str, float]:
    return _named(name, mean_interval(values, lowest, families))


def share_interval(
    name: str, groups: Sequence[Sequence[float]], lowest: float = 0.0, families: Families = None
) -> dict[str, float]:
    """The mean of all values, which come in a group for each problem."""
    sums, sizes = _by_family([sum(group) for group in groups], [len(group) for group in groups], families)
    return _named(name, _interval(sums[sizes > 0], sizes[sizes > 0], lowest))


def paired_gain(
    name: str, outcomes: Sequence[float], baseline: Sequence[float], families: Families = None
) -> dict[str, float]:
    return named_interval(name, [own - other for own, other in zip(outcomes, baseline, strict=True)], -1.0, families)


def compare(outcomes: Sequence[float], majority: Sequence[float], families: Families = None) -> dict[str, float]:
    """A method's accuracy, and its gain over majority vote on the same problems."""
    gain = paired_gain("gain", outcomes, majority, families)
    accuracy = named_interval("accuracy", outcomes, families=families)
    return accuracy | (dict.fromkeys(gain, 0.0) if outcomes is majority else gain)


def lower_bound(differences: Sequence[float], families: Families = None) -> float:
    """The mean's one-sided bound at 2.5%, by Student's t: on few problems a bootstrap interval is too narrow."""
    sums, sizes = _by_family(differences, [1] * len(differences), families)
    if (count := len(sums)) < 2:
        return -1.0
    mean = sums.sum() / sizes.sum()
    error = (sums - mean * sizes).std(ddof=1) * np.sqrt(count) / sizes.sum()
    # Equal values have no spread, so the more of them there are, the less the spread tells.
    tied = np.unique((sums / sizes).round(9), return_counts=True)[1].max() / count
    return float(mean - max(stats.t.ppf(0.975, count - 1) * error, tied * unseen_share(count)))


def unseen_share(count: int) -> float:
    """Up to this share of all problems could differ from `count` equal ones, and not have shown among them."""
    return float(1 - 0.025 ** (1 / count))


def _by_family(
    sums: Sequence[float], sizes: Sequence[int], families: Families
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    numbers: dict[object, int] = {}
    places = [numbers.setdefault(family, len(numbers)) for family in families or range(len(sums))]
    return np.bincount(places, sums).astype(float), np.bincount(places, sizes).astype(float)


def _interval(sums: NDArray[np.float64], sizes: NDArray[np.float64], lowest: float) -> tuple[float, float, float]:
    mean = float(sums.sum() / sizes.sum())
    if np.ptp(sums / sizes) < 1e-12:  # A bootstrap of equal values has no width.
        return mean, max(mean - unseen_share(len(sums)), lowest), min(mean + unseen_share(len(sums)), 1.0)
    low, high = stats.bootstrap(
        (sums, sizes),
        lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis),
        paired=True,
        n_resamples=RESAMPLES,
        batch=200,
        method="percentile",
        rng=0,
    ).confidence_interval
    return mean, float(low), float(high)


def _named(name: str, interval: tuple[float, float, float]) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
