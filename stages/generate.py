"""One split's problems in; a tree of graded solutions for each out."""

from prmflow.config.params import Params
from prmflow.core.concurrency import BACKLOG, for_each
from prmflow.core.errors import InputError
from prmflow.core.files import write_json
from prmflow.core.problem import LOGGED, Problem, read_problems
from prmflow.core.progress import Progress, note
from prmflow.core.tree import Tree, tree_writer
from prmflow.pipeline.data_checks import check_data, check_right_solutions, warn_of_unused_samples
from prmflow.pipeline.dvc.refill import refill
from prmflow.pipeline.placement import refusals
from prmflow.pipeline.workspace import Workspace
from prmflow.rollout.context import LONGER_CONTEXT
from prmflow.rollout.counts import SampleCounts
from prmflow.rollout.sampler import open_policy
from prmflow.rollout.solutions import logged_tree, sampled_tree

from .entry import run_stage

SAMPLES_IN_PROGRESS = 2**16
"""Enough to keep 32 replicas busy. Each is in memory until its problem is written."""


async def generate(workspace: Workspace, params: Params, split: str) -> None:
    check_data(workspace, params)
    if split == "train":  # `prmflow run` has refused by now. Plain DVC may be meant to run only some stages here.
        for reason in refusals(params, [f"generate@{split}"]):
            note(f"warning: {reason}")
    problems, samples = read_problems(workspace.problems(split)), getattr(params.generate.samples, split)
    logged = sum(len(problem.extra.get(LOGGED, [])) for problem in problems)
    if (takes_logged := getattr(params.generate.logged, split)) and problems and not logged:
        raise InputError(
            f"generate.logged.{split} is true, and no {split} problem has a logged solution. Put rows with a "
            "`response` into the data folder, or set it to false."
        )
    if logged and not takes_logged:
        note(f"generate@{split}: {logged} logged solutions are not used. generate.logged.{split} would take them.")
    if split == "train" and samples:
        warn_of_unused_samples(params)
    counts, total = SampleCounts(), logged if takes_logged else len(problems) * samples

    async def first_solutions(problem: Problem) -> Tree:
        tree = await (logged_tree(problem, policy) if takes_logged else sampled_tree(problem, policy, samples))
        counts.add(tree, 0 if takes_logged else samples, params.policy.max_tokens)
        policy.faults.require_few(of=total)
        if split == "train" and not takes_logged and samples:
            check_right_solutions(counts, params, finished=counts.problems == len(problems))
        progress.advance(len(tree.rollouts) if takes_logged else samples)
        return tree

    async with open_policy(params, workspace.store) as policy:
        refill(policy.store, workspace, workspace.samples(split))
        with (
            tree_writer(workspace.samples(split)) as write,
            Progress(f"generate@{split}", total, "solutions") as progress,
        ):
            progress.advance(0, "the first batch is under way")
            at_once = min(params.runtime.concurrency, SAMPLES_IN_PROGRESS // max(samples, 1) or 1)
            await for_each(
                problems,
                first_solutions,
                write,
                at_once,
                backlog=2 if at_once < params.runtime.concurrency else BACKLOG,
            )

    write_json(workspace.metrics(f"generate-{split}"), counts.metrics())
    if total:
        note(f"generate@{split}: {counts}")
    if counts.cut_by_context:
        note(f"warning: the model's context cut samples short of policy.max_tokens. {LONGER_CONTEXT}")
    if counts.cut_by_context or counts.failed_requests:
        note(f"Those are not kept, so `dvc repro --force --single-item generate@{split}` would ask for them again.")


if __name__ == "__main__":
    run_stage(generate)
