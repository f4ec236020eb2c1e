"""The label sets of the comparisons: one pool of sampled problems, annotated each way, and drawn from at equal cost."""

import asyncio
import random
from collections.abc import Sequence
from itertools import accumulate

from prmflow.annotators.annotator import Models
from prmflow.annotators.run import annotate_tree
from prmflow.config.data_stages import AnnotateParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import Progress
from prmflow.core.tree import Tree
from prmflow.sampling.sampler import Sampler


async def annotated(pool: Sequence[Tree], settings: Record, policy: Sampler) -> list[Tree]:
    params = AnnotateParams(**settings)

    async def label(tree: Tree) -> Tree:
        annotation = await annotate_tree(tree, Models(policy, policy.domain), params)
        progress.advance()
        return annotation.tree

    with Progress(f"annotate by {params.method}", len(pool), "problems") as progress:
        return await asyncio.gather(*map(label, pool))


def at_cost(trees: Sequence[Tree], tokens: int, seed: int) -> list[Tree]:
    """As many problems as that many sampled tokens pay for. A seed takes them in one order from every label set."""
    shuffled = random.Random(seed).sample(list(trees), len(trees))
    costs = list(accumulate(sum(each.tokens for each in tree.rollouts) for tree in shuffled))
    if costs[-1] < tokens:
        raise InputError(f"All {len(trees)} problems cost only {costs[-1]} tokens. Lower --tokens.")
    paid = {tree.problem.id for tree, cost in zip(shuffled, costs, strict=True) if cost <= tokens}
    return [tree for tree in trees if tree.problem.id in paid]
