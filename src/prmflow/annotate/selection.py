"""Which solutions the labelling budget is spent on."""

import asyncio
import random

from prmflow.config.annotation import Select
from prmflow.problem import Problem
from prmflow.reward.protocol import Scorer
from prmflow.tree import Rollout


async def select(problem: Problem, solutions: list[Rollout], selector: Scorer | None, params: Select) -> list[Rollout]:
    """`active` is the mix of Lightman et al. (2023): the most convincing wrong answers, then the best of the rest."""
    if params.method == "all":
        return solutions
    distinct = finished(solutions)
    if params.method == "uniform":
        return random.Random(problem.id).sample(distinct, min(params.solutions, len(distinct)))
    assert selector is not None
    readings = await asyncio.gather(*(selector.score(problem.question, each.path) for each in distinct))
    ranked = [each for _, each in sorted(zip(readings, distinct, strict=True), key=lambda pair: -pair[0].score)]
    wrong = [each for each in ranked if each.correct is False][: round(params.wrong_share * params.solutions)]
    return wrong + [each for each in ranked if each not in wrong][: params.solutions - len(wrong)]


def finished(solutions: list[Rollout]) -> list[Rollout]:
    """Each once. A solution that was cut ends in half a step, which a labeller would blame."""
    return list({each.path: each for each in solutions if each.end == "finished"}.values())
