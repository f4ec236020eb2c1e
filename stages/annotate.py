"""The training trees in; the same trees, grown and labelled, out."""

from collections import Counter

from prmflow.annotate.annotation import Models
from prmflow.annotate.methods import annotate_tree, passes_filter
from prmflow.config.annotation import PinnedModel
from prmflow.config.params import Params
from prmflow.domains import CodeDomain
from prmflow.errors import InputError
from prmflow.files import write_json
from prmflow.models.pins import pinned
from prmflow.models.source import labeller_source
from prmflow.policy.concurrency import for_each
from prmflow.policy.judge import open_judge
from prmflow.policy.sampler import open_policy
from prmflow.progress import Progress, listed, note
from prmflow.reward.protocol import Scorer
from prmflow.tree import Tree, read_trees, tree_writer
from prmflow.workspace.layout import Workspace
from prmflow.workspace.refill import refill
from prmflow.workspace.supply import check_supply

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
    check_supply(workspace, params)
    source, settings, counts = workspace.samples("train"), params.annotate, Counter[str]()
    chosen = sum(passes_filter(tree, settings) for tree in read_trees(source))
    has_trees = next(read_trees(source), None) is not None
    if params.has_own_labels and has_trees and not chosen and settings.method != "mutation":
        raise InputError(
            "No training problem has both a right and a wrong solution, or a gold answer to tell them by, so no step "
            "can be labelled. Raise generate.samples.train or policy.temperature, or use problems that the policy "
            "solves only sometimes."
        )
    teacher = await _load(settings.teacher, "teacher") if chosen and settings.method == "teacher" else None
    selector = await _load(settings.select, "select") if chosen and settings.select.method == "active" else None

    async def label(tree: Tree) -> Tree:
        annotation = await annotate_tree(tree, Models(policy, teacher, selector, judge, sandbox), settings)
        counts.update(annotation.counts)
        if settings.needs_rollouts:
            progress.total -= annotation.budget * passes_filter(tree, settings)
        else:
            progress.advance(passes_filter(tree, settings))
        return annotation.tree

    async with open_policy(params, workspace.store) as policy, open_judge(params, workspace.store) as judge:
        sandbox = policy.domain.sandbox if isinstance(policy.domain, CodeDomain) else None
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


async def _load(model: PinnedModel, role: str) -> Scorer:
    from prmflow.reward.live import LiveScorer

    # A teacher is asked for the chance that a step is wrong, and a neutral step is not.
    return await LiveScorer.start(
        pinned(labeller_source(model, role)), neutral="positive" if role == "teacher" else None
    )


if __name__ == "__main__":
    run_stage(annotate)
