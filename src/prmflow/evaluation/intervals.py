"""Uncertainty over problems.

Samples of one problem are not independent, and neither are problems of one family, which share a wording or a group.
So families are what is resampled. Where none are given, each problem is its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # It loads its parts on first use. `stats` takes half a second, which each stage and command would pay.
from numpy.typing import NDArray

from prmflow.evaluation.figures import Estimate

Floats = NDArray[np.float64]

RESAMPLES = 4000
LEVEL = 0.025
"""The chance that a one-sided bound is wrong."""
RETRY_LEVEL = 0.015
"""Divided by the number of the try, it takes the place of LEVEL from the second try on."""
ENOUGH_TO_TELL = 10
"""With fewer problems a bootstrap has too little to resample, and no verdict is given."""


def is_too_few(problems: int) -> bool:
    return problems < ENOUGH_TO_TELL


def mean_estimate(values: Sequence[float], families: Sequence[str] = (), lowest: float = 0.0) -> Estimate:
    """Of one value for each problem, from `lowest` to 1."""
    return pooled_estimate([[value] for value in values], families, lowest)


def pooled_estimate(groups: Sequence[Sequence[float]], families: Sequence[str] = (), lowest: float = 0.0) -> Estimate:
    """The mean of all values, which come in a group for each problem."""
    sums, sizes = _by_family(groups, families)
    mean = float(sums.sum() / sizes.sum())
    if np.ptp(sums / sizes) < 1e-12:
        return _interval(mean, np.array([mean]), len(sums), lowest)

    def ratio(sums: Floats, sizes: Floats, axis: int) -> Floats:
        return np.asarray(sums.sum(axis) / sizes.sum(axis))

    resampled = scipy.stats.bootstrap(
        (sums, sizes), ratio, paired=True, n_resamples=RESAMPLES, batch=200, method="percentile", rng=0
    ).bootstrap_distribution
    return _interval(mean, resampled, len(sums), lowest)


def lower_bound(differences: Sequence[float], families: Sequence[str] = (), level: float = LEVEL) -> float:
    """The mean's one-sided bound, by Student's t: on few problems a bootstrap interval is too narrow."""
    sums, sizes = _by_family([[each] for each in differences], families)
    if (count := len(sums)) < 2:
        return -1.0
    mean = sums.sum() / sizes.sum()
    error = (sums - mean * sizes).std(ddof=1) * np.sqrt(count) / sizes.sum()
    # Equal values have no spread, so the more of them there are, the less the spread tells.
    tied = np.unique((sums / sizes).round(9), return_counts=True)[1].max() / count
    return float(mean - max(scipy.stats.t.ppf(1 - level, count - 1) * error, tied * _unseen_share(count, level)))


def bound_after_ties(lead: float, bound: float, families: int, earlier: Sequence[float], is_noisy: bool) -> float:
    """The `bound` of a `lead`, lowered since `earlier` leads over the same rival were within noise too.

    Given enough tries, one would pass by luck, so each is tested more strictly. That alone would soon stop real gains
    as well. But where the rival's figure `is_noisy`, the models that tied with it tell how lucky it was. Their mean is
    a steadier rival, and a strict lead over either will do.
    """
    noise = lead - bound
    if not (ties := [each for each in earlier if each > -noise]):
        return bound
    tries = len(ties) + 1
    strict, plain = scipy.stats.t.isf([RETRY_LEVEL / tries, LEVEL], max(families - 1, 1))
    allowance = noise * strict / plain
    if is_noisy:
        allowance = min(allowance, sum(ties) / tries + allowance * np.sqrt((1 + 1 / tries) / 2))
    return min(bound, float(lead - allowance))


@dataclass(frozen=True)
class Bootstrap:
    """A metric that is no mean, such as F1, as a function of how often each family is drawn."""

    families: int
    of_draws: Callable[[Floats], float]
    lowest: float = 0.0

    @property
    def value(self) -> float:
        return self.of_draws(np.ones(self.families))

    def resampled(self) -> Floats:
        """Every metric gets the same resamples, which pairs two models on the same solutions."""
        rng, count = np.random.default_rng(0), self.families
        draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        return np.array([self.of_draws(each.astype(float)) for each in draws])

    def estimate(self) -> Estimate:
        return _interval(self.value, self.resampled(), self.families, self.lowest)

    def lower_bound(self, level: float = LEVEL) -> float:
        """As for a mean. Two models that agree on every solution have no spread, and may still differ on others."""
        spread = scipy.stats.t.ppf(1 - level, max(self.families - 1, 1)) * self.resampled().std(ddof=1)
        return self.value - max(float(spread), _unseen_share(self.families, level))

    def __sub__(self, other: "Bootstrap") -> "Bootstrap":
        return Bootstrap(self.families, lambda draws: self.of_draws(draws) - other.of_draws(draws), -1.0)


def _interval(value: float, resampled: Floats, count: int, lowest: float) -> Estimate:
    """The percentiles are moved out to match Student's t, since the plain ones are too close on few families."""
    others = max(count - 1, 1)
    level = scipy.stats.norm.cdf(np.sqrt(count / others) * scipy.stats.t.ppf(LEVEL, others))
    low, high = np.quantile(resampled, [level, 1 - level]).tolist()
    if is_too_few(count) or low == high:
        # The families that were not seen may lie at either end of the range, however well these agree.
        unseen = _unseen_share(count)
        low, high = min(low, value - unseen * (value - lowest)), max(high, value + unseen * (1 - value))
    return Estimate(value, low, high, count)


def _unseen_share(count: int, level: float = LEVEL) -> float:
    """Up to this share of all problems could differ from `count` equal ones, and not have shown among them."""
    return float(1 - level ** (1 / count))


def _by_family(groups: Sequence[Sequence[float]], families: Sequence[str]) -> tuple[Floats, Floats]:
    """The sum and the number of values, for each family that has any."""
    numbers: dict[object, int] = {}
    places = [numbers.setdefault(family, len(numbers)) for family in families or range(len(groups))]
    sums, sizes = (np.bincount(places, list(map(total, groups))).astype(float) for total in (sum, len))
    return sums[sizes > 0], sizes[sizes > 0]
