"""Running the chosen search on one problem."""

from dataclasses import dataclass

from prmflow.config.evaluation import Search
from prmflow.core.plugins import load_plugin
from prmflow.core.problem import Problem
from prmflow.reward.protocol import Scorer
from prmflow.rollout.protocol import Policy
from prmflow.search.beam import beam, best_of_n, dvts
from prmflow.search.explorer import Candidate, Explorer, SearchMethod, best_finished
from prmflow.search.hgs import hgs
from prmflow.search.mcts import mcts

SEARCHES: dict[str, SearchMethod] = {each.__name__: each for each in (beam, dvts, mcts, hgs, best_of_n)}


@dataclass(frozen=True)
class Found:
    best: Candidate | None
    """A solution that states an answer, if the search saw one; failing that, the best of those that got furthest."""
    tokens: int
    past_context: int = 0


async def run_search(problem: Problem, policy: Policy, scorer: Scorer, params: Search) -> Found:
    method = SEARCHES.get(params.method) or load_plugin(params.method, "search.method")
    explorer = Explorer(problem, policy, scorer, params)
    best = await method(explorer, params)
    if best is None or best.answer is None:
        furthest = max(explorer.seen, key=lambda each: (len(each.steps), each.value), default=None)
        best = best_finished(explorer.seen) or best or furthest
    return Found(best, explorer.tokens, explorer.past_context)


def metric_name(method: str) -> str:
    return f"{method.rpartition(':')[2].removesuffix('_search')}_search"
