"""Running the chosen search on one problem."""

from dataclasses import dataclass

from prmflow.config.evaluation import Search
from prmflow.config.methods import SEARCHES
from prmflow.core.plugins import load_method, require_callable
from prmflow.core.problem import Problem
from prmflow.domains.domain import Domain
from prmflow.reward.protocol import Scorer
from prmflow.rollout.protocol import Policy
from prmflow.search.explorer import Candidate, Explorer, SearchMethod, best_finished


@dataclass(frozen=True)
class SearchModels:
    policy: Policy
    scorer: Scorer
    greedy: Policy
    """The policy at temperature 0, as a baseline."""
    domain: Domain


@dataclass(frozen=True)
class SearchResult:
    best: Candidate | None
    """A solution that states an answer, or else the best of the longest partial solutions."""
    tokens: int
    past_context: int = 0


def get_search(method: str, params: Search) -> SearchMethod:
    found = load_method(method, SEARCHES, "search.method", params.workspace)
    search: SearchMethod = require_callable(found, method, "search.method")
    return search


async def run_search(problem: Problem, policy: Policy, scorer: Scorer, params: Search) -> SearchResult:
    explorer = Explorer(problem, policy, scorer, params)
    best = await get_search(params.method, params)(explorer, params)
    if best is None or best.answer is None:
        furthest = max(explorer.seen, key=lambda each: (len(each.steps), each.value), default=None)
        best = best_finished(explorer.seen) or best or furthest
    return SearchResult(best, explorer.tokens, explorer.past_context)


def metric_name(method: str) -> str:
    return f"{method.rpartition(':')[2].removesuffix('_search')}_search"
