"""The training trees in; the same trees, grown and labelled, out."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from prmflow.annotators.annotation import Models
from prmflow.annotators.methods import annotate_tree, passes_filter
from prmflow.config.params import Params
from prmflow.core.concurrency import for_each
from prmflow.core.errors import InputError
from prmflow.core.files import write_json
from prmflow.core.progress import Progress, listed, note
from prmflow.core.tree import Tree, read_trees, tree_writer
from prmflow.domains import CodeDomain
from prmflow.inference.pins import pinned
from prmflow.inference.source import ModelSource, labeller_sources
from prmflow.pipeline.data_checks import check_data
from prmflow.pipeline.dvc.refill import refill
from prmflow.pipeline.placement import local_plan
from prmflow.pipeline.workspace import Workspace
from prmflow.planning.serving import Serving
from prmflow.reward.protocol import Scorer
from prmflow.rollout.judge import open_judge
from prmflow.rollout.sampler import open_policy, start_engine

from .entry import run_stage

NOTHING_LABELLED = (
    "Raise annotate.budget, or check that the problems have answers and that any judge can finish a verdict in "
    "annotate.judge.max_tokens."
)
NOTHING_MUTATED = (
    "It needs solutions with equations such as `4 * 9 = 36`, or for code, references that pass their tests. Check the "
    "`solution` column, or set annotate.method to omegaprm."
)


async def annotate(workspace: Workspace, params: Params) -> None:
    check_data(workspace, params)
    source, settings, counts = workspace.samples("train"), params.annotate, Counter[str]()
    chosen = sum(passes_filter(tree, settings) for tree in read_trees(source))
    has_trees = next(read_trees(source), None) is not None
    if params.has_own_labels and has_trees and not chosen and settings.method != "mutation":
        raise InputError(
            "No training problem has both a right and a wrong solution, or a gold answer to tell them by, so no step "
            "can be labelled. Raise generate.samples.train or policy.temperature, or use problems that the policy "
            "solves only sometimes."
        )

    async def label(tree: Tree) -> Tree:
        annotation = await annotate_tree(tree, models, settings)
        counts.update(annotation.counts)
        if settings.needs_rollouts:
            progress.total -= annotation.budget * passes_filter(tree, settings)
        else:
            progress.advance(passes_filter(tree, settings))
        return annotation.tree

    async with (
        _labellers(params, labeller_sources(params) if chosen else {}) as (labellers, serving),
        open_policy(params, workspace.store, partial(start_engine, serving=serving)) as policy,
        open_judge(params, workspace.store) as judge,
    ):
        sandbox = policy.domain.sandbox if isinstance(policy.domain, CodeDomain) else None
        models = Models(policy, labellers.get("teacher"), labellers.get("select"), judge, sandbox)
        refill(policy.store, workspace, workspace.labels)
        work = (chosen * settings.budget, "rollouts") if settings.needs_rollouts else (chosen, "problems")
        with tree_writer(workspace.labels) as write, Progress("annotate", *work) as progress:
            if settings.needs_rollouts:
                policy.on_rollouts = progress.advance
            await for_each(read_trees(source), label, write, params.runtime.concurrency)
            if chosen and not counts["labels"]:
                remedy = NOTHING_MUTATED if settings.method == "mutation" else NOTHING_LABELLED
                raise InputError(f"{settings.method} labelled no step ({listed(counts)}). {remedy}")

    counts.update(
        rollouts=0, tokens=0, judge_tokens=judge.tokens if judge else 0, grader_timeouts=policy.timeouts.count
    )
    write_json(workspace.metrics("annotate"), dict(sorted(counts.items())))
    if chosen:
        note(f"annotate: {listed(counts)}.")


@asynccontextmanager
async def _labellers(
    params: Params, sources: dict[str, ModelSource]
) -> AsyncIterator[tuple[dict[str, Scorer], Serving | None]]:
    """The reward models by their role, and what they leave of the cards to the policy."""
    if not sources:
        yield {}, None
        return
    from prmflow.reward.live import open_live_scorer

    sharing, scorers = local_plan(params).annotating(), {}
    async with AsyncExitStack() as stack:
        for role, source in sources.items():
            # A teacher is asked for the chance that a step is wrong, and a neutral step is not.
            model, neutral = getattr(params.annotate, role), "positive" if role == "teacher" else None
            scorers[role] = await stack.enter_async_context(
                open_live_scorer(pinned(source), sharing.places, neutral, layout=model.layout, step_tag=model.step_tag)
            )
        yield scorers, sharing.serving


if __name__ == "__main__":
    run_stage(annotate)
