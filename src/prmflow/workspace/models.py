"""Opening the policy and the reward models that a stage needs, placed on this machine so that they fit together."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prmflow.annotators.annotator import Models
from prmflow.config.hub import ModelSource, pinned, pinned_backbone
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import Params, RuntimeParams
from prmflow.core.completions import Policy
from prmflow.core.problem import Problem
from prmflow.core.tree import Node, Rollout
from prmflow.domains.domain import get_domain
from prmflow.hardware.gpus import present_gpus
from prmflow.hardware.layout import Placement, VllmLayout, on_every_gpu
from prmflow.model.batcher import UNMERGED, Batcher
from prmflow.model.scores import Backend, Scored, Scorer, ScoringConfig
from prmflow.sampling.judge import ChatJudge, open_judge
from prmflow.sampling.sampler import Sampler, open_policy
from prmflow.search.explorer import Candidate, SearchModels, run_search
from prmflow.training.objective import get_objective
from prmflow.training.parent import base_of
from prmflow.workspace.folder import Workspace
from prmflow.workspace.gpu_plan import local_plan, serving_beside
from prmflow.workspace.needs import labeller_sources

if TYPE_CHECKING:
    from prmflow.model.local import SyncModel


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
            scorer = _incremental(pinned(source), colocation.placement, **options)
            scorers[role] = await stack.enter_async_context(scorer)
        policy = await stack.enter_async_context(open_sampler(params, journals, serving))
        judge = await stack.enter_async_context(open_judge(params.annotate.judge, params.runtime, journals))
        yield Models(policy, policy.domain, scorers.get("teacher"), scorers.get("select"), judge), policy, judge


@asynccontextmanager
async def open_search_models(params: Params, model: Path, workspace: Workspace | None) -> AsyncIterator[SearchModels]:
    """With the `workspace` that trained the model, samples are stored, and on a CPU so are a frozen head's features."""
    source, domain = ModelSource(str(model), "main", "the model"), get_domain(params)
    colocation, settings = local_plan(params).searching(source), params.search.applied_to(params.policy)
    journals = workspace.journals if workspace else None
    # A search's samples already depend on their batch, so its scores may too.
    if workspace and not present_gpus().count and ScoringConfig.load(model).readout:
        scoring = _on_features(model, workspace, params, colocation.placement)
    else:
        scoring = _incremental(source, colocation.placement, fast=True)
    async with scoring as scorer, open_policy(settings, domain, params.runtime, journals, colocation.serving) as policy:
        yield SearchModels(
            *share_cpu(policy, scorer, params.runtime, colocation.device), policy.greedy(), domain, scorer
        )


async def solve_question(question: str, backend: Backend, params: Params) -> Candidate | None:
    """Solves one question with the search in `params`, or with best-of-N, which suits any policy, if none is set."""
    search = params.search.model_copy(update={"method": "best_of_n"} if params.search.method == "none" else {})
    settings, serving = search.applied_to(params.policy), serving_beside(backend, params)
    async with open_policy(settings, get_domain(params), params.runtime, None, serving) as policy:
        return (await run_search(Problem(question, answer=""), policy, Batcher(backend), search)).best


def _incremental(source: ModelSource, placement: Placement, **options: Any) -> AbstractAsyncContextManager[Batcher]:
    from prmflow.model.local import load_incremental, open_replicas

    return open_replicas(partial(load_incremental, source, cache_bytes=placement.cache_bytes, **options), placement)


def _on_features(
    folder: Path, workspace: Workspace, params: Params, placement: Placement
) -> AbstractAsyncContextManager[Batcher]:
    from prmflow.model.local import open_replicas

    return open_replicas(partial(own_model_loader(folder, workspace, params), is_incremental=True), placement)


def workspace_scorer(workspace: Workspace, params: Params) -> AbstractAsyncContextManager[Batcher]:
    """For the steps' probabilities, which are the same before and after calibration."""
    return _on_every_gpu(own_model_loader(workspace.weights, workspace, params), params.runtime)


def folder_scorer(folder: Path, params: Params) -> AbstractAsyncContextManager[Batcher]:
    return _on_every_gpu(partial(_network, folder, params.evaluate.bf16), params.runtime)


def own_model_loader(folder: Path, workspace: Workspace, params: Params) -> Callable[..., "SyncModel"]:
    """For a model that `params` trained. A frozen backbone's head reuses stored features, so it scores in seconds."""
    if ScoringConfig.load(folder).readout:
        return partial(_head_on_features, folder, workspace.features, base_of(pinned_backbone(params.train)))
    return partial(_network, folder, params.evaluate.bf16)


def _on_every_gpu(load: Callable[[], "SyncModel"], runtime: RuntimeParams) -> AbstractAsyncContextManager[Batcher]:
    from prmflow.model.local import open_replicas

    return open_replicas(load, on_every_gpu(runtime, present_gpus()), UNMERGED)


def _network(folder: Path, fast: bool) -> "SyncModel":
    from prmflow.model.checkpoint import load_folder

    return load_folder(folder, fast=fast)


def _head_on_features(folder: Path, features: Path, params: TrainParams, is_incremental: bool = False) -> "SyncModel":
    from prmflow.hardware.devices import keep_freed_memory
    from prmflow.training.frozen.features import FeatureStore
    from prmflow.training.frozen.head import StoredScorer, load_head

    keep_freed_memory()
    return StoredScorer(FeatureStore(features, params, ScoringConfig.load(folder), is_incremental), load_head(folder))


def initial_scoring(params: Params) -> ScoringConfig:
    domain = get_domain(params)
    splitter, classes = domain.prompt(params.policy).splitter, get_objective(params.train).classes
    return ScoringConfig(
        params.train.view,
        neutral=params.train.neutral,
        thinking=params.policy.thinking,
        keeps_indentation=domain.is_preformatted,
        steps=splitter.steps,
        step_pattern=splitter.pattern,
        # The chances of a step's sentences can be multiplied only if there are two classes.
        by_sentence=params.train.view == "full" and not domain.is_preformatted and classes == 1,
        has_finished=True,
        domain=params.domain,
    )


def share_cpu(policy: Policy, scorer: Scorer, runtime: RuntimeParams, device: str) -> tuple[Policy, Scorer]:
    """Wraps them to take turns if both run on this machine's CPU, where at once both take several times as long."""
    if device == "cpu" and runtime.has_local_server:
        return (turns := TimeSharing(policy, scorer)), turns
    return policy, scorer


class TimeSharing:
    """Runs sampling calls or scoring calls, never both. Neither starves, since a search soon needs the other."""

    def __init__(self, policy: Policy, scorer: Scorer) -> None:
        self._policy, self._scorer = policy, scorer
        self._kind, self._calls, self._free = "", 0, asyncio.Event()

    async def sample(self, problem: Problem, start: Node, visits: range, *, one_step: bool = False) -> list[Rollout]:
        async with self._turn("sampling"):
            return await self._policy.sample(problem, start, visits, one_step=one_step)

    async def score(self, question: str, steps: Sequence[str]) -> Scored:
        async with self._turn("scoring"):
            return await self._scorer.score(question, steps)

    @asynccontextmanager
    async def _turn(self, kind: str) -> AsyncIterator[None]:
        while self._calls and self._kind != kind:
            await self._free.wait()
        self._kind, self._calls = kind, self._calls + 1
        self._free.clear()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._free.set()
