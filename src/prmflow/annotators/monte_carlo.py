"""Labels from how solutions end: with rollouts from every step (Math-Shepherd, Wang et al., 2023), or with none."""

import asyncio
from collections.abc import Iterator

from prmflow.annotators.annotation import Annotation
from prmflow.annotators.annotator import Annotator
from prmflow.config.annotation import Annotate
from prmflow.config.sampling import Policy
from prmflow.core.tree import Label, Rollout, Tree


async def outcome(annotation: Annotation, params: Annotate) -> list[Label]:
    """Each step gets the outcome of the solutions that pass through it."""
    return Tree(annotation.tree.problem, annotation.solutions).rollout_labels()


async def every_step(annotation: Annotation, params: Annotate) -> list[Label]:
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
    nodes = [path[:depth] for depth in range(1, steps + 1)]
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


def budget_conflicts(params: Annotate, policy: Policy) -> Iterator[str]:
    if params.budget < params.rollouts_per_probe:
        yield f"annotate.budget does not pay for one probe of {params.rollouts_per_probe} rollouts. Raise it."


OUTCOME = Annotator(outcome, needs_gold=True)
EVERY_STEP = Annotator(every_step, needs_rollouts=True, gives_pairs=True, conflicts=budget_conflicts)
