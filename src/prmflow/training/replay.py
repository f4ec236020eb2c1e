"""Which problems a warm start trains on: those that are new to the parent, and a replay of the others."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from prmflow.config.training import Train
from prmflow.data.labels.precedence import training_trees
from prmflow.reward.scores import ScoringConfig
from prmflow.training.ancestry import TARGETS
from prmflow.training.parent import Parent

T = TypeVar("T")

REPLAY = 2
"""Old problems for each new one, in each epoch."""
RATE_FACTOR = 0.3
"""The parent's rates had decayed to zero. At their full height, a short run undoes more than it adds."""


def new_to(parent: Parent, params: Train, trees: Sequence[Path], scoring: ScoringConfig) -> set[str] | None:
    """The ids of the problems that the parent has not learnt as they are now. None if that may be any of them."""
    ancestry = parent.ancestry
    if not ancestry or parent.head_obstacle(params) or not parent.reads_steps_as(scoring):
        return None
    if set(ancestry.changed_settings(params)).intersection(TARGETS):
        return None
    return ancestry.new_problems(training_trees(trees))


def epochs(new: Sequence[T], old: Sequence[T], params: Train) -> Iterator[list[T]]:
    """The problems of each epoch, in its order. Every epoch replays another draw of the old ones."""
    rng, problems = random.Random(params.seed), list(new)
    for _ in range(params.epochs):
        if old:
            problems = [*new, *rng.sample(old, replayed(len(new), len(old)))]
        rng.shuffle(problems)
        yield list(problems)


def with_lower_rates(params: Train) -> Train:
    rates = {name: RATE_FACTOR * getattr(params, name) for name in ("learning_rate", "head_learning_rate")}
    return params.model_copy(update=rates)


def replayed(new: int, old: int) -> int:
    return min(REPLAY * new, old)
