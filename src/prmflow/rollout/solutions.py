"""Each problem's initial solutions: sampled now, or logged by the user."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from prmflow.core.concurrency import BACKLOG, for_each
from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED, Problem, count_logged
from prmflow.core.progress import Progress
from prmflow.core.steps import MAX_STEPS
from prmflow.core.tree import ROOT, Rollout, Tree
from prmflow.rollout.counts import SampleCounts
from prmflow.rollout.protocol import Policy
from prmflow.rollout.sampler import Sampler

SAMPLES_IN_PROGRESS = 2**16
"""Enough to keep 32 replicas busy. Each is in memory until its problem is written."""


async def generate_trees(
    problems: Sequence[Problem],
    samples: int | None,
    policy: Sampler,
    write: Callable[[Tree], object],
    *,
    concurrency: int,
    title: str,
    must_be_right: bool = False,
) -> SampleCounts:
    """Writes a tree of graded solutions for each problem, in order. With `samples` None, uses the logged solutions.

    With `must_be_right`, stops early if the policy is never correct.
    """
    counts, total = SampleCounts(), count_logged(problems) if samples is None else len(problems) * samples

    async def first_solutions(problem: Problem) -> Tree:
        tree = await (logged_tree(problem, policy) if samples is None else sampled_tree(problem, policy, samples))
        counts.add(tree, samples or 0, policy.params.max_tokens)
        policy.failures.require_few(of=total)
        if must_be_right and samples:
            counts.require_some_right(finished=counts.problems == len(problems))
        progress.advance(len(tree.rollouts) if samples is None else samples)
        return tree

    at_once = min(concurrency, max(SAMPLES_IN_PROGRESS // (samples or 1), 1))
    with Progress(title, total, "solutions") as progress:
        progress.advance(0, "the first batch is under way")
        await for_each(problems, first_solutions, write, at_once, backlog=2 if at_once < concurrency else BACKLOG)
    return counts


async def sampled_tree(problem: Problem, policy: Policy, samples: int) -> Tree:
    """Samples a problem's solutions. Failed requests are dropped, since they would count as wrong solutions."""
    rollouts = await policy.sample(problem, ROOT, range(samples))
    return Tree(_without_logs(problem), [each for each in rollouts if not each.is_empty])


async def logged_tree(problem: Problem, policy: Sampler) -> Tree:
    """Logged solutions cost no tokens here, and are taken to be complete."""
    split, texts = policy.prompt.steps_of, problem.extra.get(LOGGED, [])
    rollouts = [Rollout(ROOT, split(text), "finished", 0, "logged", visit) for visit, text in enumerate(texts)]
    if (longest := max((len(each.steps) for each in rollouts), default=0)) > MAX_STEPS:
        raise InputError(
            f"A logged solution to {problem.quoted} has {longest} steps, and the limit is {MAX_STEPS}. Remove "
            "it, or set policy.steps to paragraph."
        )
    return Tree(_without_logs(problem), await policy.grade(problem, rollouts))


def _without_logs(problem: Problem) -> Problem:
    return replace(problem, extra={name: value for name, value in problem.extra.items() if name != LOGGED})
