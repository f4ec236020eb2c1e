"""The model and held-out problems in; how well it guides the policy, step by step, out."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from prmflow.config.params import Params
from prmflow.evaluation.measures import GREEDY, Attempt, measure_searches
from prmflow.evaluation.samples import collect_samples, sets_of
from prmflow.files import Record, write_json
from prmflow.models.source import ModelSource
from prmflow.policy.concurrency import for_each
from prmflow.policy.protocol import Policy
from prmflow.policy.sampler import Sampler, open_policy
from prmflow.problem import Problem
from prmflow.progress import Progress
from prmflow.reward.protocol import Scorer
from prmflow.search.methods import metric_name, run_search
from prmflow.search.turns import coordinated
from prmflow.tree import ROOT, Tree, read_trees
from prmflow.workspace.layout import Workspace
from prmflow.workspace.supply import check_supply

from .entry import run_stage


async def search(workspace: Workspace, params: Params) -> None:
    check_supply(workspace, params)
    settings, figures = params.search, {}
    if settings.methods:
        from prmflow.reward.live import LiveScorer

        # A search's samples already depend on their batch, so its scores may too.
        scorer = await LiveScorer.start(ModelSource(str(workspace.model), "main", "the model"), fast=True)
        async with open_policy(params.for_search(), workspace.store) as policy:
            for name, trees in sets_of(settings.split, read_trees(workspace.samples(settings.split))).items():
                figures[name] = await _measure(trees[: settings.problems], policy, scorer, params)
    write_json(workspace.metrics("search"), figures)
    points = [  # DVC draws only points that all have the same fields.
        {"method": method if len(figures) == 1 else f"{name}: {method}"}
        | {field: value for field, value in row.items() if not field.startswith("over_")}
        for name, own in figures.items()
        for method, row in own.items()
        if isinstance(row, dict)
    ]
    write_json(workspace.plot("search"), {"points": points})


async def _measure(trees: Sequence[Tree], policy: Sampler, scorer: Scorer, params: Params) -> Record:
    from prmflow.models.hardware import device

    models = coordinated(policy, scorer, params.runtime, device().type)

    async def searched(method: str, problem: Problem) -> Attempt:
        found = await run_search(problem, *models, params.search.model_copy(update={"method": method}))
        answer = found.best.answer if found.best else None
        return bool(answer and await asyncio.to_thread(policy.domain.grade, problem.answer, answer)), found.tokens

    ways: dict[str, Callable[[Problem], Awaitable[Attempt]]] = {}
    if params.search.greedy:
        ways[GREEDY] = partial(_decoded, policy.greedy())
    ways |= {metric_name(method): partial(searched, method) for method in params.search.methods}
    attempts = {name: await _on_each(trees, way, name, params.runtime.concurrency) for name, way in ways.items()}
    return measure_searches([collect_samples(tree, policy.domain) for tree in trees], attempts)


async def _decoded(policy: Policy, problem: Problem) -> Attempt:
    [rollout] = await policy.sample(problem, ROOT, range(1))
    return bool(rollout.correct), rollout.tokens


async def _on_each(
    trees: Sequence[Tree], way: Callable[[Problem], Awaitable[Attempt]], name: str, concurrency: int
) -> list[Attempt]:
    async def attempt(tree: Tree) -> Attempt:
        result = await way(tree.problem)
        progress.advance()
        return result

    attempts: list[Attempt] = []
    with Progress(name.replace("_", " "), len(trees), "problems") as progress:
        await for_each(trees, attempt, attempts.append, concurrency)
    return attempts


if __name__ == "__main__":
    run_stage(search)
