"""Spending `annotate.judge.max_requests`: which solutions the judge is asked about, and keeping its verdicts."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, Self

from prmflow.annotators.annotator import Judge
from prmflow.core.completions import ContextError
from prmflow.core.concurrency import BudgetSpentError, RequestLimits
from prmflow.core.files import check_format, digest, read_json, write_json
from prmflow.core.problem import Problem
from prmflow.core.progress import clock, counted, note
from prmflow.core.tree import Node, Rollout, Tree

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


class StoringJudge(Judge, Protocol):
    identity: str
    limits: RequestLimits

    def has_reply(self, problem: Problem, steps: Node) -> bool:
        """Whether `first_error` would need no request."""


class BudgetedJudge:
    """Is told of every solution with `expect`, chooses among them in `plan`, and then judges.

    A run that has new solutions gets the whole budget. One that has none gets only what the budget was raised by, so
    that running the stage again costs nothing and gives the same labels.
    """

    def __init__(self, judge: StoringJudge, last: LastRun) -> None:
        self._judge, self._last, self._budget = judge, last, judge.limits.budget
        self._expected, self._logs, self._over_budget = set[str](), set[str](), set[str]()
        self._unanswered: dict[str, tuple[bool, bool, int, str]] = {}
        """The solutions that need a request, each with its rank."""
        self._verdicts: dict[str, dict[str, Verdict]] = defaultdict(dict)
        self._granted, self._skipped, self._lost_to_retries = 0, Counter[str](), 0

    def expect(self, problem: Problem, solutions: list[Rollout]) -> None:
        """Ranks one solution of each problem before a second of any, in the order of a hash, which is a fair sample.

        Logs that passed come after those, since their outcome already says that their steps are good. Last come
        solutions that got no reply before, or they would use up more of the budget each week.
        """
        by_key = {solution_key(problem, each.path): each for each in solutions}
        self._expected.update(by_key)
        self._logs.update(key for key, each in by_key.items() if each.is_log)
        places = Counter[bool]()
        for key, each in sorted(by_key.items()):
            if not self._last.has_reply(problem, each.path) and not self._judge.has_reply(problem, each.path):
                has_passed = each.is_log and each.correct is True
                has_failed_before = self._last.verdicts.get(key) in (TOO_LONG, FAILED)
                self._unanswered[key] = has_failed_before, has_passed, places[has_passed], key
                places[has_passed] += 1

    def plan(self, started: Path) -> None:
        """Chooses the solutions and says what they will cost. The file `started` outlives an interrupted run."""
        ranked = sorted(self._unanswered, key=self._unanswered.__getitem__)
        requests = len(ranked)
        if self._budget is not None:
            is_repeat = self._expected <= self._last.verdicts.keys()
            spent = self._last.budget if is_repeat else 0
            self._granted = max(self._budget, spent)
            self._judge.limits.budget = max(self._budget - spent - self._answered_since(started, spent), 0)
            requests = min(requests, self._judge.limits.budget)
            self._over_budget = set(ranked[requests:])
            if is_repeat and self._budget <= spent:
                # Replies that later runs have stored on this machine would change the labels of an older version.
                self._over_budget = {key for key in self._expected if isinstance(self._last.verdicts[key], str)}
        if rate := self._judge.limits.per_minute:
            pace = f"which takes about {clock(60 * requests / rate)} at {rate} a minute"
        else:
            pace = "as fast as it answers, since runtime.judge_requests_per_minute is not set"
        sends = f"will be sent {counted(requests, 'requests')}, {pace}" if requests else "will be sent no request"
        stored = len(self._expected) - len(self._over_budget) - requests
        note(
            f"annotate: the judge {sends}. Solutions: {len(self._expected)}. With a stored verdict: {stored}. "
            f"Over budget: {len(self._over_budget)}."
        )

    def _answered_since(self, started: Path, spent: int) -> int:
        """How many replies an interrupted run got for these same solutions. They came out of the same budget."""
        run, unanswered = digest(self._judge.identity, sorted(self._expected), spent), len(self._unanswered)
        if started.exists() and (earlier := read_json(started))["run"] == run:
            return max(int(earlier["unanswered"]) - unanswered, 0)
        write_json(started, {"run": run, "unanswered": unanswered})
        return 0

    async def first_error(self, problem: Problem, steps: Node) -> int | None:
        key = solution_key(problem, steps)
        verdict = self._verdicts[problem.id][key] = await self._verdict(problem, steps, key)
        if isinstance(verdict, str):
            self._skipped[verdict] += 1
            return None
        return verdict

    async def _verdict(self, problem: Problem, steps: Node, key: str) -> Verdict:
        if self._last.has_reply(problem, steps):
            return self._last.verdicts[key]
        if key in self._over_budget:
            return self._last.verdicts.get(key, OVER_BUDGET)
        try:
            verdict = await self._judge.first_error(problem, steps)
        except BudgetSpentError:
            self._lost_to_retries += key in self._expected
            return OVER_BUDGET
        except ContextError:
            # A log is as long as it is. A sample that does not fit shows a setting that is wrong for all of them.
            if key not in self._logs:
                raise
            return TOO_LONG
        return verdict if self._judge.has_reply(problem, steps) else FAILED

    def keep_verdicts(self, tree: Tree, solutions: list[Rollout]) -> None:
        """Puts the verdicts on a labelled tree's `solutions` into its problem."""
        given = self._verdicts[tree.problem.id]
        # A custom annotator may not have asked about all of them.
        keys = sorted(solution_key(tree.problem, each.path) for each in solutions)
        verdicts = {key: given.get(key, OVER_BUDGET) for key in keys}
        # Samples with no budget store none, as in earlier releases, so that an upgrade trains nothing.
        if verdicts and (tree.logs or self._budget is not None):
            kept = {"format": FORMAT, "judge": self._judge.identity, "budget": self._granted, "verdicts": verdicts}
            tree.problem = replace(tree.problem, extra=tree.problem.extra | {VERDICTS: kept})

    def report(self, counts: Counter[str]) -> None:
        """Adds to the stage's counts, and says what was sent."""
        sent, over_budget, too_long = self._judge.limits.sent, self._skipped[OVER_BUDGET], self._skipped[TOO_LONG]
        counts.update(judge_requests=sent, solutions_over_judge_budget=over_budget, logs_too_long=too_long)
        # The annotator saw only that these have no verdict.
        counts["solutions_without_verdict"] = max(counts["solutions_without_verdict"] - over_budget - too_long, 0)
        note(f"annotate: the judge was sent {counted(sent, 'requests')}. Solutions left over budget: {over_budget}.")
        if self._lost_to_retries:
            note(
                f"warning: retries used up the requests of {counted(self._lost_to_retries, 'solutions')}. Check the "
                "judge's server and runtime.judge_requests_per_minute, and raise annotate.judge.max_requests."
            )
        if too_long:
            note(
                f"warning: skipped {counted(too_long, 'logs')} that the judge's context cannot hold. Give its server a "
                "longer one, or lower annotate.judge.max_tokens."
            )
