"""Monte Carlo tree search with UCT, as Ma et al. (2024) use it to compare the steps that follow one prefix."""

from collections.abc import Iterator

from prmflow.annotators.annotation import Annotation
from prmflow.annotators.annotator import Annotator
from prmflow.config.annotation import Annotate
from prmflow.config.sampling import Policy
from prmflow.core.tree import ROOT, Label, Node, Rollout
from prmflow.core.uct import Branch, back_up, descend


async def mcts(annotation: Annotation, params: Annotate) -> list[Label]:
    """Values are backed up to the root, so a step's value leans toward its best continuations."""
    root, settings = Branch(ROOT), params.mcts
    branches: list[Branch] = []
    final: dict[Node, Rollout] = {}
    for _ in range(settings.iterations):
        if not annotation.budget:
            break
        path = descend(root, settings.exploration)
        leaf = path[-1]
        # A step is rolled out once before it is expanded. The last of the budget is kept for a rollout.
        can_expand = (leaf.tries or leaf is root) and annotation.budget > settings.candidates
        if can_expand and leaf.node not in final and len(leaf.node) < settings.max_depth:
            steps = {each.path: each for each in await annotation.expand(leaf.node, settings.candidates) if each.steps}
            final |= {node: each for node, each in steps.items() if each.end != "step"}
            leaf.children = [Branch(node) for node in steps]
            branches += leaf.children
            path += leaf.children[:1]
        node = path[-1].node
        ending = final.get(node) or (await annotation.roll_out(node, 1))[0]
        back_up(path, None if ending.correct is None else float(ending.correct))
    return [Label(each.node, each.value, each.visits, "mcts") for each in branches if each.visits]


def _conflicts(params: Annotate, policy: Policy) -> Iterator[str]:
    if params.budget < params.mcts.candidates + 2:
        yield "annotate.budget does not pay for one expansion and two rollouts of mcts. Raise it."
    if params.spans:
        yield "annotate.spans cuts inside steps, and mcts samples whole ones. Set it to null."


MCTS = Annotator(
    mcts,
    needs_rollouts=True,
    needs_mixed_samples=True,
    labels_samples=False,
    gives_outcomes=False,
    gives_pairs=True,
    conflicts=_conflicts,
)
