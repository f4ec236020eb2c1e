"""The searches: best-of-N, beam search, DVTS, heuristic greedy search (Ma et al., 2023) and Monte Carlo tree search."""

import asyncio
from dataclasses import dataclass, field

from prmflow.config.model_stages import SearchParams
from prmflow.core.tree import ROOT, Node
from prmflow.core.uct import Branch, back_up, descend
from prmflow.search.explorer import Candidate, Explorer, best_finished, best_first

UCT_EXPLORATION = 0.5


async def beam(explorer: Explorer, params: SearchParams) -> Candidate | None:
    return await _beam(explorer, params.beams, params.candidates)


async def dvts(explorer: Explorer, params: SearchParams) -> Candidate | None:
    """Diverse verifier tree search: trees of one beam each, so that no early favourite can crowd out the rest."""
    await asyncio.gather(*(_beam(explorer, 1, params.candidates) for _ in range(params.beams)))
    return best_finished(explorer.seen)


async def best_of_n(explorer: Explorer, params: SearchParams) -> Candidate | None:
    return best_finished(await explorer.complete(ROOT, params.candidates))


async def _beam(explorer: Explorer, width: int, candidates: int) -> Candidate | None:
    # The root stands in for all the beams, so the first depth has the same budget as the others.
    ranked, seen = await explorer.expand(ROOT, width * candidates), []
    while ranked:
        seen += ranked
        unfinished = [each for each in ranked[:width] if each.answer is None]
        width -= len(ranked[:width]) - len(unfinished)  # A finished solution keeps its beam.
        groups = await asyncio.gather(*(explorer.expand(each.steps, candidates) for each in unfinished))
        ranked = best_first([each for group in groups for each in group])
    return best_finished(seen)


@dataclass
class _Fork:
    steps: Node
    sampled: int = 0
    known: set[Node] = field(default_factory=set)
    neutral: list[Candidate] = field(default_factory=list)
    """Children to fall back on when no positive one turns up."""


async def hgs(explorer: Explorer, params: SearchParams) -> Candidate | None:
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


async def mcts(explorer: Explorer, params: SearchParams) -> Candidate | None:
    root = Branch(ROOT)
    final: dict[Node, float] = {}
    """The reward of each terminal node: a finished solution's value, or 0 for a dead end."""
    for _ in range(params.walks):
        path = descend(root, UCT_EXPLORATION)
        # Each simulation runs to the end. With one expansion each, similar scores would keep all near the root.
        while (leaf := path[-1]).node not in final:
            children = await explorer.expand(leaf.node, params.candidates)
            final |= {each.steps: each.value for each in children if each.answer is not None}
            if not children:
                final[leaf.node] = 0.0
            # A step's own score counts as its first visit.
            leaf.children = [Branch(each.steps, reward=each.value, visits=1, tries=1) for each in children]
            path += leaf.children[:1]
        back_up(path, final[leaf.node])
    return best_finished(explorer.seen)
