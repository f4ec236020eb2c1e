"""A problem's first solutions: sampled now, or logged by the user."""

from dataclasses import replace

from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED, Problem
from prmflow.core.steps import MOST_STEPS
from prmflow.core.tree import ROOT, Rollout, Tree
from prmflow.rollout.protocol import Policy
from prmflow.rollout.sampler import Sampler


async def sampled_tree(problem: Problem, policy: Policy, samples: int) -> Tree:
    """A request that failed is no solution, and would count as a wrong one."""
    rollouts = await policy.sample(problem, ROOT, range(samples))
    return Tree(_bare(problem), [each for each in rollouts if not each.is_void])


async def logged_tree(problem: Problem, policy: Sampler) -> Tree:
    """Logged solutions cost no tokens here, and are taken to be complete."""
    split, texts = policy.prompt.steps_of, problem.extra.get(LOGGED, [])
    rollouts = [Rollout(ROOT, split(text), "finished", 0, "logged", visit) for visit, text in enumerate(texts)]
    if (longest := max((len(each.steps) for each in rollouts), default=0)) > MOST_STEPS:
        raise InputError(
            f"A logged solution to {problem.quoted} has {longest} steps, and the limit is {MOST_STEPS}. Remove "
            "it, or set policy.steps to paragraph."
        )
    return Tree(_bare(problem), await policy.grade(problem, rollouts))


def _bare(problem: Problem) -> Problem:
    return replace(problem, extra={name: value for name, value in problem.extra.items() if name != LOGGED})
