"""Bayesian search for first errors: draws the most informative rollout per token, and stops when confident.

A prefix with the error still succeeds at a small, lucky rate. A correct prefix's success rate starts at the root's, and
then stays, rises or falls. None of these is known, so the posterior is over all of them jointly.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from prmflow.annotators.annotator import Annotation, Annotator
from prmflow.config.data_stages import AnnotateParams
from prmflow.core.labels import with_visits
from prmflow.core.tree import ADAPTIVE, Label, Node, Rollout, nodes_on

MAX_ROLLOUTS = 48
"""For one solution."""

ROOT_RATES = np.linspace(0.05, 0.95, 10)
RISES = {-0.5: 0.1, 0.0: 0.25, 0.5: 0.3, 1.0: 0.35}
"""The prior over how the success rate rises. At 1, all steps are equally risky, so it reaches 1 at the end."""
LUCKY_RATES = {0.005: 0.4, 0.03: 0.4, 0.1: 0.2}

MAX_POSITIONS = 64
"""The posterior's size is quadratic in steps, so a longer solution uses this many evenly spaced ones."""

Array = NDArray[np.float64]


async def adaptive(annotation: Annotation, params: AnnotateParams) -> list[Label]:
    """Labels searched solutions with posterior estimates, since early stopping biases raw success rates."""
    tree, labels = annotation.tree, dict[Node, Label]()
    for solution in {each.path: each for each in annotation.solutions if each.correct is False}.values():
        nodes = nodes_on(solution.path)
        # A solution that continues from a known error needs no search.
        if any(node in labels and labels[node].value == 0 for node in nodes[:-1]):
            rates: list[float] | None = []
        else:
            rates = await locate(annotation, solution, params)
            annotation.counts["solutions_left_unsure" if rates is None else "first_errors"] += 1
        if rates is not None:
            for index, node in enumerate(nodes):
                labels.setdefault(node, Label(node, rates[index] if index < len(rates) else 0.0, 0, ADAPTIVE))
    others = [label for label in tree.rollout_labels() if label.node not in labels]
    return with_visits(list(labels.values()), tree) + others


async def locate(
    annotation: Annotation, solution: Rollout, params: AnnotateParams, prior: Array | float = 1.0
) -> list[float] | None:
    """The success rate after each step before the first wrong one. None if the rollouts ran out too early.

    `prior` weighs the error's positions. docs/performance.md says why no model's guess is used for it.
    """
    path = solution.path
    depths = np.linspace(0, len(path), min(len(path), MAX_POSITIONS) + 1).round().astype(int).tolist()
    belief = Posterior(np.ones(len(depths) - 1) * prior)
    # Assumes that a rollout is as long as the steps that it replaces.
    costs = np.array([len("".join(path[depth:])) for depth in depths[:-1]], float)

    def learn(rollouts: Iterable[Rollout]) -> None:
        for rollout in rollouts:
            if rollout.correct is not None and (depth := _leaves_at(rollout, path)) is not None:
                belief.observe(int(np.searchsorted(depths, depth, "right")) - 1, rollout.correct)

    learn(each for each in annotation.tree.rollouts if each is not solution and not each.one_step)
    for _ in range(MAX_ROLLOUTS):
        if belief.most_likely()[1] >= params.adaptive.confidence or not annotation.budget:
            break
        position = 1 + int((belief.information() / costs)[1:].argmax())
        learn(await annotation.roll_out(path[: depths[position]], 1))
    error, probability = belief.most_likely()
    if probability < params.adaptive.confidence:
        return None
    return [float(np.interp(depth, depths[:-1], belief.correct_rates())) for depth in range(1, depths[error + 1])]


def _leaves_at(rollout: Rollout, path: Node) -> int | None:
    """The depth at which the rollout leaves `path`. One that repeats all of `path` counts for its start."""
    own = rollout.path
    if own[: len(path)] == path:
        return len(rollout.start) if len(rollout.start) < len(path) else None
    shared = next((depth for depth, (a, b) in enumerate(zip(own, path, strict=False)) if a != b), len(own))
    return shared if shared >= len(rollout.start) else None


class Posterior:
    def __init__(self, positions: Array) -> None:
        # The axes are the first wrong step, the root's rate, its rise, the lucky rate, and a prefix's length.
        depths = np.arange(steps := len(positions))
        self._correct_rates = ROOT_RATES[:, None, None] ** (1 - np.multiply.outer(list(RISES), depths / steps))
        holds_error = np.less.outer(depths, depths)[:, None, None, None, :]
        lucky = np.array(list(LUCKY_RATES))[:, None]
        self._rates: Array = np.where(holds_error, lucky, self._correct_rates[:, :, None, :])
        prior = np.multiply.outer(list(RISES.values()), list(LUCKY_RATES.values()))
        self._belief: Array = np.multiply.outer(np.outer(positions, np.ones(len(ROOT_RATES))), prior)
        self._belief /= self._belief.sum()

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


ADAPTIVE_SEARCH = Annotator(adaptive, needs_rollouts=True, needs_mixed_samples=True, gives_pairs=True)
