"""A problem's first solutions: sampled now, or logged by the user."""

import asyncio
from dataclasses import replace

from prmflow.domains.grading import graded
from prmflow.policy.protocol import Policy
from prmflow.policy.sampler import Sampler
from prmflow.problem import LOGGED, Problem
from prmflow.tree import ROOT, Rollout, Tree


async def sampled_tree(problem: Problem, policy: Policy, samples: int) -> Tree:
    return Tree(_bare(problem), await policy.sample(problem, ROOT, range(samples)))


async def logged_tree(problem: Problem, policy: Sampler) -> Tree:
    """Logged solutions cost no tokens here, and are taken to be complete."""
    domain, split, texts = policy.domain, policy.prompt.steps_of, problem.extra.get(LOGGED, [])
    rollouts = [Rollout(ROOT, split(text), "finished", 0, "logged", visit) for visit, text in enumerate(texts)]
    return Tree(_bare(problem), await asyncio.to_thread(lambda: [graded(problem, each, domain) for each in rollouts]))


def _bare(problem: Problem) -> Problem:
    return replace(problem, extra={name: value for name, value in problem.extra.items() if name != LOGGED})
