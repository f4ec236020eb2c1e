"""Selection and backup of Monte Carlo tree search, for annotation and for guided search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from prmflow.core.tree import Node


@dataclass
class Branch:
    node: Node
    children: list["Branch"] = field(default_factory=list)
    reward: float = 0.0
    visits: int = 0
    tries: int = 0
    """The visits, plus the simulations through this node whose outcome was unknown."""

    @property
    def value(self) -> float:
        return self.reward / self.visits


def uct(child: Branch, parent: Branch, exploration: float) -> float:
    if not child.tries:
        return math.inf
    return child.reward / child.tries + exploration * math.sqrt(math.log(parent.tries) / child.tries)


def descend(root: Branch, exploration: float) -> list[Branch]:
    """The branches from the root to a leaf."""
    path = [root]
    while path[-1].children:
        path.append(max(path[-1].children, key=lambda child: uct(child, path[-1], exploration)))
    return path


def back_up(path: Sequence[Branch], reward: float | None) -> None:
    for branch in path:
        branch.tries += 1
        branch.visits += reward is not None
        branch.reward += reward or 0.0
