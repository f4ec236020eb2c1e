"""Running each search on held-out problems, to measure it against voting on their samples."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

from prmflow.config.evaluation import Search
from prmflow.core.concurrency import for_each
from prmflow.core.problem import Problem
from prmflow.core.progress import Progress, note
from prmflow.core.tree import ROOT, Tree
from prmflow.evaluation.figures import AnswerFigures
from prmflow.evaluation.measures import GREEDY, Attempt, measure_searches
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.scoring import collect_samples, set_name
from prmflow.reward.protocol import longer_than_context
from prmflow.rollout.protocol import Policy
from prmflow.search.methods import SearchModels, metric_name, run_search

Sampled = list[tuple[Problem, ProblemSamples]]
Solver = Callable[[Problem], Awaitable[Attempt]]


async def evaluate_searches(
    trees: Iterable[Tree], models: SearchModels, params: Search, concurrency: int
) -> dict[str, AnswerFigures]:
    """By the name of each held-out set, on its first `params.problems` problems."""
    sets = defaultdict[str, Sampled](list)
    for tree in trees:
        if tree.rollouts and len(own := sets[set_name(params.split, tree.problem)]) != params.problems:
            own.append((tree.problem, collect_samples(tree, models.domain)))
    return {name: await _measure(sampled, models, params, concurrency) for name, sampled in sets.items()}


async def _measure(sampled: Sampled, models: SearchModels, params: Search, concurrency: int) -> AnswerFigures:
    problems, past_context = [problem for problem, _ in sampled], 0

    async def searched(method: str, problem: Problem) -> Attempt:
        nonlocal past_context
        found = await run_search(problem, models.policy, models.scorer, params.model_copy(update={"method": method}))
        past_context += found.past_context
        answer = found.best.answer if found.best else None
        return bool(answer and await asyncio.to_thread(models.domain.grade, problem.answer, answer)), found.tokens

    solvers: dict[str, Solver] = {GREEDY: partial(_decoded, models.greedy)} if params.greedy else {}
    solvers |= {metric_name(method): partial(searched, method) for method in params.methods}
    attempts = {name: await _on_each(problems, solver, name, concurrency) for name, solver in solvers.items()}
    figures = measure_searches([samples for _, samples in sampled], attempts)
    if past_context:
        note(f"warning: search: {longer_than_context(past_context, 'candidates')} Such a beam is not continued.")
        figures.past_context = past_context
    return figures


async def _decoded(policy: Policy, problem: Problem) -> Attempt:
    [rollout] = await policy.sample(problem, ROOT, range(1))
    return bool(rollout.correct), rollout.tokens


async def _on_each(problems: Sequence[Problem], solver: Solver, name: str, concurrency: int) -> list[Attempt]:
    async def attempt(problem: Problem) -> Attempt:
        result = await solver(problem)
        progress.advance()
        return result

    attempts: list[Attempt] = []
    with Progress(name.replace("_", " "), len(problems), "problems") as progress:
        await for_each(problems, attempt, attempts.append, concurrency)
    return attempts
