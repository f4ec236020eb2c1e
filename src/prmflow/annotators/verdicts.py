"""The judge's verdicts as the annotate stage's output keeps them, so that the next run has them on any machine."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from prmflow.core.files import check_format, digest
from prmflow.core.problem import Problem
from prmflow.core.tree import Node

VERDICTS, FORMAT = "prmflow.verdicts", 1
"""The key in `Problem.extra`, and the version of what it holds."""

Verdict = int | str | None
"""The index of the first wrong step, -1 for none, None for a reply that names no step, or why there is no reply."""
OVER_BUDGET, TOO_LONG, FAILED = "over_budget", "too_long", "failed"


def solution_key(problem: Problem, steps: Node) -> str:
    return digest(problem.id, steps)


@dataclass
class LastRun:
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    budget: int = 0
    """The requests that these solutions have been granted."""

    @classmethod
    def of(cls, problems: Iterable[Problem], judge: str) -> Self:
        """Another judge's verdicts are left out."""
        last = cls()
        for kept in filter(None, (problem.extra.get(VERDICTS) for problem in problems)):
            check_format("The judge's verdicts in outputs/labels.jsonl", kept["format"], FORMAT)
            if kept["judge"] == judge:
                last.verdicts |= kept["verdicts"]
                last.budget = kept["budget"]
        return last

    def has_reply(self, problem: Problem, steps: Node) -> bool:
        return not isinstance(self.verdicts.get(solution_key(problem, steps), OVER_BUDGET), str)


def with_verdicts(problem: Problem, verdicts: Mapping[str, Verdict], judge: str, budget: int) -> Problem:
    kept = {"format": FORMAT, "judge": judge, "budget": budget, "verdicts": dict(sorted(verdicts.items()))}
    return replace(problem, extra=problem.extra | {VERDICTS: kept})
