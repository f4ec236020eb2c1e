"""Running the chosen search on one problem."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from prmflow.config.model_stages import SearchParams
from prmflow.config.plugins import SEARCHES, load_method, require_callable
from prmflow.core.completions import Policy
from prmflow.core.problem import Problem
from prmflow.core.steps import strip_blank_lines
from prmflow.core.tree import Node
from prmflow.domains.domain import Domain
from prmflow.model.batcher import Batcher
from prmflow.model.scores import Scored, Scorer, solution_score, veto


@dataclass(frozen=True)
class Candidate:
    steps: Node
    answer: str | None
    """None while the solution is unfinished."""
    scored: Scored
    value: float
    """The step scores, combined by `search.aggregation`. It is 0 if some step was not read."""
    unread: int = 0
    """How many of its last steps lie past the reward model's context. `scored` has them as wrong."""


class Explorer:
    """One problem's search in progress."""

    def __init__(self, problem: Problem, policy: Policy, scorer: Scorer, params: SearchParams) -> None:
        self.question = problem.question
        self.tokens = 0
        """All tokens that the policy has generated, including those of discarded steps."""
        self.past_context = 0
        """The candidates that were too long for the reward model. Unfinished ones are dropped."""
        self.seen: list[Candidate] = []
        # The choices are part of the question, and an answer may name one by its text.
        self._problem = Problem(problem.question, "", {"choices": problem.extra.get("choices")})
        self._policy, self._scorer, self._params = policy, scorer, params
        self._drawn: Counter[tuple[Node, bool]] = Counter()

    @property
    def exhausted(self) -> bool:
        return self._params.budget is not None and self.tokens >= self._params.budget

    async def expand(self, steps: Node, count: int) -> list[Candidate]:
        """Samples `count` new next steps. Returns those that are whole and distinct, the best first.

        There are none past `search.max_steps`, or once the budget is spent.
        """
        return await self._draw(steps, count, one_step=True) if len(steps) < self._params.max_steps else []

    async def complete(self, steps: Node, count: int) -> list[Candidate]:
        """Samples `count` whole solutions that begin with `steps`, and returns those that state an answer."""
        return await self._draw(steps, count, one_step=False)

    async def _draw(self, start: Node, count: int, one_step: bool) -> list[Candidate]:
        if self.exhausted or count <= 0:
            return []
        first = self._drawn[start, one_step]
        self._drawn[start, one_step] += count
        drawn = await self._policy.sample(self._problem, start, range(first, first + count), one_step=one_step)
        self.tokens += sum(rollout.tokens for rollout in drawn)
        # A program may end with no further step.
        whole = [
            each for each in drawn if each.answer is not None or (each.end == "step" and "".join(each.steps).strip())
        ]
        usable = list({strip_blank_lines("".join(each.steps)): each for each in whole}.values())
        all_scored = await asyncio.gather(*(self._scorer.score(self.question, each.path) for each in usable))
        aggregation, found = self._params.aggregation, []
        for each, scored in zip(usable, all_scored, strict=True):
            unread = len(each.path) - len(scored.scores)
            value = scored.score if aggregation == "auto" else solution_score(scored.scores, aggregation, unread)
            if value and each.answer is not None and scored.finished is not None:
                value *= veto(scored.finished)
            if unread:
                self.past_context += 1
                if each.answer is None:
                    continue
                # No search may accept it by its last score, but it is kept as a fallback answer.
                scored = replace(scored, scores=scored.scores + [0.0] * unread, ratings=scored.ratings + [-1] * unread)
            found.append(Candidate(each.path, each.answer, scored, value or 0.0, unread))
        self.seen += found
        return best_first(found)


SearchMethod = Callable[[Explorer, SearchParams], Awaitable[Candidate | None]]


@dataclass(frozen=True)
class SearchModels:
    policy: Policy
    scorer: Scorer
    greedy: Policy
    """The policy at temperature 0, as a baseline."""
    domain: Domain
    reranker: Batcher
    """The scorer again, for the whole samples of the votes that a search is set beside."""


@dataclass(frozen=True)
class SearchResult:
    best: Candidate | None
    """A solution that states an answer, or else the best of the longest partial solutions."""
    tokens: int
    past_context: int = 0


async def run_search(problem: Problem, policy: Policy, scorer: Scorer, params: SearchParams) -> SearchResult:
    explorer = Explorer(problem, policy, scorer, params)
    best = await get_search(params.method, params)(explorer, params)
    if best is None or best.answer is None:
        furthest = max(explorer.seen, key=lambda each: (len(each.steps), each.value), default=None)
        best = best_finished(explorer.seen) or best or furthest
    return SearchResult(best, explorer.tokens, explorer.past_context)


def get_search(method: str, params: SearchParams) -> SearchMethod:
    found = load_method(method, SEARCHES, "search.method", params.workspace)
    search: SearchMethod = require_callable(found, method, "search.method")
    return search


def metric_name(method: str) -> str:
    return f"{method.rpartition(':')[2].removesuffix('_search')}_search"


def best_first(candidates: list[Candidate]) -> list[Candidate]:
    """The last step breaks ties: under `min`, all good continuations of a weak step have the same value."""
    return sorted(candidates, key=lambda each: (each.value, each.scored.scores[-1:]), reverse=True)


def best_finished(candidates: list[Candidate]) -> Candidate | None:
    return next((each for each in best_first(candidates) if each.answer is not None), None)
