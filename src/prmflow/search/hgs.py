"""Heuristic greedy search (HGS-PRM, Ma et al., 2023): take a positive step at once, and back out of dead ends."""

from dataclasses import dataclass, field

from prmflow.config.evaluation import Search
from prmflow.core.tree import ROOT, Node
from prmflow.search.explorer import Candidate, Explorer, best_finished, best_first


@dataclass
class _Fork:
    steps: Node
    sampled: int = 0
    known: set[Node] = field(default_factory=set)
    neutral: list[Candidate] = field(default_factory=list)
    """Children to fall back on when no positive one turns up."""


async def hgs(explorer: Explorer, params: Search) -> Candidate | None:
    path = [_Fork(ROOT)]
    for _ in range(params.iterations):
        if not path or explorer.exhausted:
            break
        fork, chosen = path[-1], None
        if fork.sampled < params.candidates and len(fork.steps) < params.max_steps:
            fork.sampled += 1
            chosen = _accept_or_defer(await explorer.expand(fork.steps, 1), fork, params.accept)
        elif fork.neutral:
            chosen, *fork.neutral = best_first(fork.neutral)
        else:
            path.pop()
        if chosen and chosen.answer is not None:
            return chosen
        if chosen:
            path.append(_Fork(chosen.steps))
    # Out of moves: the policy finishes the current path without guidance.
    await explorer.complete(path[-1].steps if path else ROOT, 1)
    return best_finished(explorer.seen)


def _accept_or_defer(children: list[Candidate], fork: _Fork, accept: float) -> Candidate | None:
    """Returns a new child if it is positive, and keeps it for later if it is neutral."""
    for child in children:
        rating = child.scored.ratings[-1]
        if child.steps in fork.known or rating < 0:
            continue
        fork.known.add(child.steps)
        if rating > 0 and child.scored.scores[-1] >= accept:
            return child
        fork.neutral.append(child)
    return None
