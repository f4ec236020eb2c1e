"""Beam search, DVTS and best-of-N: sample candidates, score them, and keep the best."""

import asyncio

from prmflow.config.evaluation import Search
from prmflow.core.tree import ROOT
from prmflow.search.explorer import Candidate, Explorer, best_finished, best_first


async def beam(explorer: Explorer, params: Search) -> Candidate | None:
    return await _beam(explorer, params.beams, params.candidates)


async def dvts(explorer: Explorer, params: Search) -> Candidate | None:
    """Diverse verifier tree search: trees of one beam each, so that no early favourite can crowd out the rest."""
    await asyncio.gather(*(_beam(explorer, 1, params.candidates) for _ in range(params.beams)))
    return best_finished(explorer.seen)


async def best_of_n(explorer: Explorer, params: Search) -> Candidate | None:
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
