"""Bayesian search for first errors: draws the most informative rollout per token, and stops when confident."""

from collections.abc import Iterable

import numpy as np

from prmflow.annotators.annotation import Annotation
from prmflow.annotators.annotator import Annotator
from prmflow.annotators.posterior import Posterior
from prmflow.annotators.visits import with_visits
from prmflow.config.annotation import Annotate
from prmflow.core.tree import ADAPTIVE, Label, Node, Rollout

MAX_POSITIONS = 64
"""The posterior's size is quadratic in steps, so a longer solution uses this many evenly spaced ones."""


async def adaptive(annotation: Annotation, params: Annotate) -> list[Label]:
    """Labels searched solutions with posterior estimates, since early stopping biases raw success rates."""
    tree, labels = annotation.tree, dict[Node, Label]()
    for solution in {each.path: each for each in annotation.solutions if each.correct is False}.values():
        path = solution.path
        # A solution that continues from a known error needs no search.
        if any(path[:depth] in labels and labels[path[:depth]].value == 0 for depth in range(1, len(path))):
            rates: list[float] | None = []
        else:
            rates = await locate(annotation, solution, params)
            annotation.counts["solutions_left_unsure" if rates is None else "first_errors"] += 1
        for depth, value in enumerate([] if rates is None else [*rates, *[0.0] * (len(path) - len(rates))], start=1):
            labels.setdefault(path[:depth], Label(path[:depth], value, 0, ADAPTIVE))
    others = [label for label in tree.rollout_labels() if label.node not in labels]
    return with_visits(list(labels.values()), tree) + others


async def locate(annotation: Annotation, solution: Rollout, params: Annotate) -> list[float] | None:
    """The success rate after each step before the first wrong one. None if the rollouts ran out too early."""
    path = solution.path
    depths = np.linspace(0, len(path), min(len(path), MAX_POSITIONS) + 1).round().astype(int).tolist()
    belief = Posterior(len(depths) - 1)
    # Assumes that a rollout is as long as the steps that it replaces.
    costs = np.array([len("".join(path[depth:])) for depth in depths[:-1]], float)

    def learn(rollouts: Iterable[Rollout]) -> None:
        for rollout in rollouts:
            if rollout.correct is not None and (depth := _leaves_at(rollout, path)) is not None:
                belief.observe(int(np.searchsorted(depths, depth, "right")) - 1, rollout.correct)

    learn(each for each in annotation.tree.rollouts if each is not solution and not each.one_step)
    for _ in range(params.adaptive.max_rollouts):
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


ADAPTIVE_SEARCH = Annotator(adaptive, needs_rollouts=True, needs_mixed_samples=True, gives_pairs=True)
