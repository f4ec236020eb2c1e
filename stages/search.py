"""The model and held-out problems in; how well it guides the policy, step by step, out."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from prmflow.config.params import Params
from prmflow.core.concurrency import for_each
from prmflow.core.files import Record, write_json
from prmflow.core.problem import Problem
from prmflow.core.progress import Progress, note
from prmflow.core.tree import ROOT, read_trees
from prmflow.domains import Domain
from prmflow.evaluation.measures import GREEDY, Attempt, measure_searches
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.scoring import collect_samples, set_name
from prmflow.inference.source import ModelSource
from prmflow.pipeline.data_checks import check_data
from prmflow.pipeline.placement import local_plan
from prmflow.pipeline.workspace import Workspace
from prmflow.reward.protocol import Scorer, longer_than_context
from prmflow.rollout.protocol import Policy
from prmflow.rollout.sampler import Sampler, open_policy, start_engine
from prmflow.search.methods import metric_name, run_search
from prmflow.search.turns import coordinated

from .entry import run_stage

Sampled = list[tuple[Problem, ProblemSamples]]


async def search(workspace: Workspace, params: Params) -> None:
    check_data(workspace, params)
    settings, figures = params.search, {}
    if settings.methods:
        from prmflow.reward.live import open_live_scorer

        source = ModelSource(str(workspace.model), "main", "the model")
        sharing = local_plan(params).searching(source)
        start = partial(start_engine, serving=sharing.serving)
        async with (
            # A search's samples already depend on their batch, so its scores may too.
            open_live_scorer(source, sharing.places, fast=True) as scorer,
            open_policy(params.for_search(), workspace.store, start) as policy,
        ):
            models = coordinated(policy, scorer, params.runtime, sharing.device)
            for name, sampled in _sets(workspace, params, policy.domain).items():
                figures[name] = await _measure(sampled, policy, models, params)
    write_json(workspace.metrics("search"), figures)
    points = [  # DVC draws only points that all have the same fields.
        {"method": method if len(figures) == 1 else f"{name}: {method}"}
        | {field: value for field, value in row.items() if not field.startswith("over_")}
        for name, own in figures.items()
        for method, row in own.items()
        if isinstance(row, dict)
    ]
    write_json(workspace.plot("search"), {"points": points})


def _sets(workspace: Workspace, params: Params, domain: Domain) -> dict[str, Sampled]:
    """The first problems of each set, with the samples that a search is measured against."""
    sets, split, most = defaultdict[str, Sampled](list), params.search.split, params.search.problems
    for tree in read_trees(workspace.samples(split)):
        if tree.rollouts and len(own := sets[set_name(split, tree.problem)]) != most:
            own.append((tree.problem, collect_samples(tree, domain)))
    return sets


async def _measure(sampled: Sampled, policy: Sampler, models: tuple[Policy, Scorer], params: Params) -> Record:
    problems, past_context = [problem for problem, _ in sampled], 0

    async def searched(method: str, problem: Problem) -> Attempt:
        nonlocal past_context
        found = await run_search(problem, *models, params.search.model_copy(update={"method": method}))
        past_context += found.past_context
        answer = found.best.answer if found.best else None
        return bool(answer and await asyncio.to_thread(policy.domain.grade, problem.answer, answer)), found.tokens

    ways: dict[str, Callable[[Problem], Awaitable[Attempt]]] = {}
    if params.search.greedy:
        ways[GREEDY] = partial(_decoded, policy.greedy())
    ways |= {metric_name(method): partial(searched, method) for method in params.search.methods}
    attempts = {name: await _on_each(problems, way, name, params.runtime.concurrency) for name, way in ways.items()}
    figures = measure_searches([samples for _, samples in sampled], attempts)
    if past_context:
        note(f"warning: search: {longer_than_context(past_context, 'candidates')} Such a beam is not continued.")
        figures["past_context"] = past_context
    return figures


async def _decoded(policy: Policy, problem: Problem) -> Attempt:
    [rollout] = await policy.sample(problem, ROOT, range(1))
    return bool(rollout.correct), rollout.tokens


async def _on_each(
    problems: Sequence[Problem], way: Callable[[Problem], Awaitable[Attempt]], name: str, concurrency: int
) -> list[Attempt]:
    async def attempt(problem: Problem) -> Attempt:
        result = await way(problem)
        progress.advance()
        return result

    attempts: list[Attempt] = []
    with Progress(name.replace("_", " "), len(problems), "problems") as progress:
        await for_each(problems, attempt, attempts.append, concurrency)
    return attempts


if __name__ == "__main__":
    run_stage(search)
