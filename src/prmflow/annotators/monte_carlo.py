"""Labels from how solutions end: outcomes alone, rollouts from every step, or a tree search with UCT."""

import asyncio
from collections.abc import Iterator

from prmflow.annotators.annotator import Annotation, Annotator
from prmflow.config.data_stages import AnnotateParams, PolicyParams
from prmflow.core.tree import ROOT, Label, Node, Rollout, Tree, nodes_on
from prmflow.core.uct import Branch, back_up, descend

EXPLORATION = 1.0
"""The weight of exploration in UCT, as Ma et al. set it."""


async def outcome(annotation: Annotation, params: AnnotateParams) -> list[Label]:
    """Each step gets the outcome of the solutions that pass through it."""
    return Tree(annotation.tree.problem, annotation.solutions).rollout_labels()


async def every_step(annotation: Annotation, params: AnnotateParams) -> list[Label]:
    """The labels of Math-Shepherd (Wang et al., 2023)."""
    labels = []
    for solution in annotation.solutions:
        found = await value_steps(annotation, solution, len(solution.path), params.rollouts_per_probe)
        annotation.counts["solutions_over_budget"] += found is None
        labels += found or []
    return labels


async def value_steps(annotation: Annotation, solution: Rollout, steps: int, rollouts: int) -> list[Label] | None:
    """Labels for the first `steps` of a solution. None, at no cost, if the budget cannot pay for them all.

    Only rollouts that start at a step count for it: the solution itself may have been chosen for being wrong.
    """
    tree, path = annotation.tree, solution.path
    nodes = nodes_on(path[:steps])
    is_final = {node: node == path and solution.end == "finished" for node in nodes}
    missing = {node: max(rollouts - len(tree.started_at(node)), 0) for node in nodes if not is_final[node]}
    if sum(missing.values()) > annotation.budget:
        return None
    await asyncio.gather(*(annotation.roll_out(node, count) for node, count in missing.items()))
    labels = []
    for node in nodes:
        endings = [solution] if is_final[node] else tree.started_at(node)
        if known := [each.correct for each in endings if each.correct is not None]:
            labels.append(Label(node, sum(known) / len(known), len(known), "rollouts"))
    return labels


def budget_conflicts(params: AnnotateParams, policy: PolicyParams) -> Iterator[str]:
    if params.budget < params.rollouts_per_probe:
        yield f"annotate.budget does not pay for one probe of {params.rollouts_per_probe} rollouts. Raise it."


async def mcts(annotation: Annotation, params: AnnotateParams) -> list[Label]:
    """As in Ma et al. (2024). Values are backed up to the root, so a step's leans toward its best continuations."""
    root, settings = Branch(ROOT), params.mcts
    branches: list[Branch] = []
    final: dict[Node, Rollout] = {}
    for _ in range(settings.iterations):
        if not annotation.budget:
            break
        path = descend(root, EXPLORATION)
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


def _mcts_conflicts(params: AnnotateParams, policy: PolicyParams) -> Iterator[str]:
    if params.budget < params.mcts.candidates + 2:
        yield "annotate.budget does not pay for one expansion and two rollouts of mcts. Raise it."
    if params.spans:
        yield "annotate.spans cuts inside steps, and mcts samples whole ones. Set it to null."


OUTCOME = Annotator(outcome, needs_gold=True)
EVERY_STEP = Annotator(every_step, needs_rollouts=True, gives_pairs=True, conflicts=budget_conflicts)
MCTS = Annotator(
    mcts,
    needs_rollouts=True,
    needs_mixed_samples=True,
    labels_samples=False,
    gives_outcomes=False,
    gives_pairs=True,
    conflicts=_mcts_conflicts,
)
