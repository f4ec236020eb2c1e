"""Time-sharing the CPU between a policy server and a scorer.

Each runs a thread on every core, and those threads synchronise after every operation. Running at the same time, both
take several times as long.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from prmflow.config.runtime import Runtime
from prmflow.core.problem import Problem
from prmflow.core.tree import Node, Rollout
from prmflow.reward.protocol import Scorer
from prmflow.reward.scores import Scored
from prmflow.rollout.protocol import Policy


def share_cpu(policy: Policy, scorer: Scorer, runtime: Runtime, device: str) -> tuple[Policy, Scorer]:
    """The policy and scorer to search with, wrapped to take turns if both run on this machine's CPU."""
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
