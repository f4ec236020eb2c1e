"""The posterior over a wrong solution's first error, given the outcomes of rollouts from its prefixes.

A prefix with the error still succeeds at a small, lucky rate. A correct prefix's success rate starts at the root's, and
then stays, rises or falls. None of these is known, so the posterior is over all of them jointly.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

Array = NDArray[np.float64]

ROOT_RATES = np.linspace(0.05, 0.95, 10)
RISES = {-0.5: 0.1, 0.0: 0.25, 0.5: 0.3, 1.0: 0.35}
"""The prior over how the success rate rises. At 1, all steps are equally risky, so it reaches 1 at the end."""
LUCKY_RATES = {0.005: 0.4, 0.03: 0.4, 0.1: 0.2}


class Posterior:
    def __init__(self, steps: int) -> None:
        # The axes are the first wrong step, the root's rate, its rise, the lucky rate, and a prefix's length.
        depths = np.arange(steps)
        self._correct_rates = ROOT_RATES[:, None, None] ** (1 - np.multiply.outer(list(RISES), depths / steps))
        holds_error = np.less.outer(depths, depths)[:, None, None, None, :]
        lucky = np.array(list(LUCKY_RATES))[:, None]
        self._rates: Array = np.where(holds_error, lucky, self._correct_rates[:, :, None, :])
        prior = np.multiply.outer(list(RISES.values()), list(LUCKY_RATES.values()))
        self._belief: Array = np.broadcast_to(prior, self._rates.shape[:-1]) / steps / len(ROOT_RATES)

    def observe(self, depth: int, is_right: bool) -> None:
        belief = self._belief * (self._rates[..., depth] if is_right else 1 - self._rates[..., depth])
        self._belief = belief / belief.sum()

    def most_likely(self) -> tuple[int, float]:
        """The index of the most likely first wrong step, and its probability."""
        marginal = self._belief.sum((1, 2, 3))
        return int(marginal.argmax()), float(marginal.max())

    def information(self) -> Array:
        """For each prefix, the expected information about the error's position from one more rollout, in nats."""
        marginal = self._belief.sum((1, 2, 3))
        right_and_position = np.einsum("erkl,erkld->ed", self._belief, self._rates)
        given_position = _entropy(right_and_position / np.maximum(marginal, 1e-300)[:, None])
        return np.asarray(_entropy(right_and_position.sum(0)) - marginal @ given_position)

    def correct_rates(self) -> Array:
        """For each prefix, its expected success rate if the most likely step is the first wrong one."""
        belief = self._belief[self.most_likely()[0]].sum(-1)
        return np.asarray(np.einsum("rk,rkd->d", belief / belief.sum(), self._correct_rates))


def _entropy(p: Array) -> Array:
    return np.asarray(entr(p) + entr(np.maximum(1 - p, 0)))
