"""The real policy over an engine that says what a test tells it to."""

import asyncio

from prmflow.config.params import Params
from prmflow.core.completions import Completion
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT
from prmflow.domains.domain import get_domain
from prmflow.sampling.engines import LazyEngine
from prmflow.sampling.sampler import Sampler

PROBLEM = Problem("What is 2 + 2?", "4")
SOLUTION = Completion("2 + 2 = 4.\nThe answer is 4.\n\n", 12, "stop_string")


class Scripted:
    """An engine that gives these completions in turn, and then the last one for ever."""

    def __init__(self, *completions):
        self.completions, self.requests, self.starts = list(completions or [SOLUTION]), [], 0

    async def start(self):
        self.starts += 1
        return self

    async def complete(self, request):
        self.requests.append(request)
        return [self.completions.pop(0) if len(self.completions) > 1 else self.completions[0]] * request.n

    async def close(self):
        self.closed = True

    def sample(self, visits=range(1), problem=PROBLEM, start=ROOT, store=None, one_step=False, domain="math", **policy):
        return asyncio.run(
            self.run(
                lambda sampler: sampler.sample(problem, start, visits, one_step=one_step),
                Params(policy=policy, domain=domain),
                store,
            )
        )

    async def run(self, work, params, store=None):
        engine = LazyEngine(self.start)
        try:
            return await work(Sampler(params.policy, get_domain(params), engine, store))
        finally:
            await engine.close()
