"""The label sets of the comparisons: one pool of sampled problems, annotated each way, and drawn from at equal cost."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from prmflow.annotators.annotator import Models
from prmflow.annotators.run import annotate_tree
from prmflow.config.data_stages import AnnotateParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import Progress
from prmflow.core.tree import Tree
from prmflow.model.local import SyncModel
from prmflow.model.scores import Scored, ScoringConfig
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_sampler


@dataclass(frozen=True)
class Trained:
    model: SyncModel
    scoring: ScoringConfig

    async def score(self, question: str, steps: Sequence[str]) -> Scored:
        return self.scoring.read(self.model.probabilities([(question, steps)])[0], len(steps))


def annotated(
    pool: Sequence[Tree], settings: Record, workspace: Workspace, selector: Trained | None = None
) -> list[Tree]:
    """Rollouts go to the workspace's journal, so they are sampled once."""
    params = AnnotateParams(**settings)

    async def label_all() -> list[Tree]:
        async with open_sampler(workspace.params(), workspace.journals) as policy:

            async def label(tree: Tree) -> Tree:
                annotation = await annotate_tree(tree, Models(policy, policy.domain, selector=selector), params)
                progress.advance()
                return annotation.tree

            return await asyncio.gather(*map(label, pool))

    with Progress(f"annotate by {params.method}", len(pool), "problems") as progress:
        return asyncio.run(label_all())


def at_cost(trees: Sequence[Tree], tokens: int, seed: int) -> list[Tree]:
    """As many problems as that many sampled tokens pay for. A seed takes them in one order from every label set."""
    shuffled = random.Random(seed).sample(list(trees), len(trees))
    costs = list(accumulate(sum(each.tokens for each in tree.rollouts) for tree in shuffled))
    if costs[-1] < tokens:
        raise InputError(f"All {len(trees)} problems cost only {costs[-1]} tokens. Lower --tokens.")
    return [tree for tree, cost in zip(shuffled, costs, strict=True) if cost <= tokens]
