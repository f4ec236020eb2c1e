"""The policy and the reward models of a stage that uses both, placed on this machine so that they fit together."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from prmflow.annotators.annotation import Models
from prmflow.config.params import Params
from prmflow.core.problem import Problem
from prmflow.domains.loading import get_domain
from prmflow.inference.pins import pinned
from prmflow.inference.source import ModelSource
from prmflow.pipeline.needs import labeller_sources
from prmflow.pipeline.placement import local_plan, serving_beside
from prmflow.planning.scorers import Placement
from prmflow.planning.serving import VllmLayout
from prmflow.reward.batcher import Batcher
from prmflow.reward.protocol import Backend
from prmflow.rollout.judge import ChatJudge, open_judge
from prmflow.rollout.sampler import Sampler, open_policy
from prmflow.search.explorer import Candidate
from prmflow.search.methods import SearchModels, run_search
from prmflow.search.turns import share_cpu


def open_sampler(
    params: Params, journals: Path | None = None, serving: VllmLayout | None = None
) -> AbstractAsyncContextManager[Sampler]:
    return open_policy(params.policy, get_domain(params), params.runtime, journals, serving)


@asynccontextmanager
async def open_annotation_models(
    params: Params, journals: Path, with_labellers: bool
) -> AsyncIterator[tuple[Models, Sampler, ChatJudge | None]]:
    """Yields the annotators' models, and the policy and judge separately for their journal and counts."""
    sources, scorers, serving = labeller_sources(params) if with_labellers else {}, {}, None
    async with AsyncExitStack() as stack:
        if sources:
            colocation = local_plan(params).annotating()
            serving = colocation.serving
        for role, source in sources.items():
            # A teacher is asked whether a step is wrong, and a neutral step is not.
            model, neutral = getattr(params.annotate, role), "positive" if role == "teacher" else None
            options = {"layout": model.layout, "step_tag": model.step_tag, "neutral": neutral}
            scorers[role] = await stack.enter_async_context(
                _incremental(pinned(source), colocation.placement, **options)
            )
        policy = await stack.enter_async_context(open_sampler(params, journals, serving))
        judge = await stack.enter_async_context(open_judge(params.annotate.judge, params.runtime, journals))
        yield Models(policy, policy.domain, scorers.get("teacher"), scorers.get("select"), judge), policy, judge


@asynccontextmanager
async def open_search_models(params: Params, model: Path, journals: Path | None) -> AsyncIterator[SearchModels]:
    source, domain = ModelSource(str(model), "main", "the model"), get_domain(params)
    colocation, settings = local_plan(params).searching(source), params.search.applied_to(params.policy)
    async with (
        # A search's samples already depend on their batch, so its scores may too.
        _incremental(source, colocation.placement, fast=True) as scorer,
        open_policy(settings, domain, params.runtime, journals, colocation.serving) as policy,
    ):
        yield SearchModels(*share_cpu(policy, scorer, params.runtime, colocation.device), policy.greedy(), domain)


async def solve_question(question: str, backend: Backend, params: Params) -> Candidate | None:
    """Solves one question with the search in `params`, or with best-of-N, which suits any policy, if none is set."""
    search = params.search.model_copy(update={"method": "best_of_n"} if params.search.method == "none" else {})
    settings, serving = search.applied_to(params.policy), serving_beside(backend, params)
    async with open_policy(settings, get_domain(params), params.runtime, None, serving) as policy:
        return (await run_search(Problem(question, answer=""), policy, Batcher(backend), search)).best


def _incremental(source: ModelSource, placement: Placement, **options: Any) -> AbstractAsyncContextManager[Batcher]:
    from prmflow.reward.backends.local import load_incremental
    from prmflow.reward.backends.replicas import open_replicas

    return open_replicas(partial(load_incremental, source, cache_bytes=placement.cache_bytes, **options), placement)
