"""Which solutions the labelling budget is spent on."""

import asyncio
import random
from collections import Counter

from prmflow.config.annotation import Select
from prmflow.core.problem import Problem
from prmflow.core.tree import Rollout
from prmflow.reward.protocol import Scorer


async def select(
    problem: Problem, solutions: list[Rollout], selector: Scorer | None, params: Select, counts: Counter[str]
) -> list[Rollout]:
    """`active` is the mix of Lightman et al. (2023): the most convincing wrong answers, then the best of the rest."""
    if params.method == "all":
        return solutions
    distinct = finished(solutions)
    if params.method == "uniform":
        return random.Random(problem.id).sample(distinct, min(params.solutions, len(distinct)))
    assert selector is not None
    all_scored = await asyncio.gather(*(selector.score(problem.question, each.path) for each in distinct))
    pairs = list(zip(all_scored, distinct, strict=True))
    counts += Counter("solutions_past_context" for scored in all_scored if scored.score is None)
    ranked = [each for _, each in sorted(pairs, key=lambda pair: pair[0].score or 0.0, reverse=True)]
    wrong = [each for each in ranked if each.correct is False][: round(params.wrong_share * params.solutions)]
    return wrong + [each for each in ranked if each not in wrong][: params.solutions - len(wrong)]


def finished(solutions: list[Rollout]) -> list[Rollout]:
    """The distinct finished solutions. A truncated one ends in half a step, which a labeller would mark wrong."""
    return list({each.path: each for each in solutions if each.end == "finished"}.values())
