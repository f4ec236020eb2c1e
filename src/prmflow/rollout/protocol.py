"""The policy interface that annotators and searches use."""

from typing import Protocol

from prmflow.core.problem import Problem
from prmflow.core.tree import Node, Rollout


class Policy(Protocol):
    async def sample(self, problem: Problem, start: Node, visits: range, *, one_step: bool = False) -> list[Rollout]:
        """One graded continuation of `start` for each visit. The same visit gives the same rollout again."""
