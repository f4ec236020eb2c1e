"""Monte Carlo tree search in which the reward model guides each rollout, and scores its end."""

from prmflow.config.evaluation import Search
from prmflow.core.tree import ROOT, Node
from prmflow.core.uct import Branch, back_up, descend
from prmflow.search.explorer import Candidate, Explorer, best_finished


async def mcts(explorer: Explorer, params: Search) -> Candidate | None:
    root = Branch(ROOT)
    final: dict[Node, float] = {}
    """The reward of each terminal node: a finished solution's value, or 0 for a dead end."""
    for _ in range(params.walks):
        path = descend(root, params.exploration)
        # Each simulation runs to the end. With one expansion each, similar scores would keep all near the root.
        while (leaf := path[-1]).node not in final:
            children = await explorer.expand(leaf.node, params.candidates)
            final |= {each.steps: each.value for each in children if each.answer is not None}
            if not children:
                final[leaf.node] = 0.0
            # A step's own score counts as its first visit.
            leaf.children = [Branch(each.steps, reward=each.value, visits=1, tries=1) for each in children]
            path += leaf.children[:1]
        back_up(path, final[leaf.node])
    return best_finished(explorer.seen)
