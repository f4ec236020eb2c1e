"""The step labels that mutation gives held-out problems, for the evaluate stage and the gate alike."""

import asyncio
from collections import Counter

from prmflow.annotators.mutation import mutation_labels
from prmflow.config.params import Params
from prmflow.core.concurrency import for_each
from prmflow.core.problem import Problem
from prmflow.core.progress import Progress
from prmflow.core.tree import Tree, read_trees
from prmflow.domains import CodeDomain, Domain
from prmflow.pipeline.workspace import Workspace


def mutated_trees(workspace: Workspace, params: Params, domain: Domain, split: str) -> list[Tree]:
    """Held-out references give step labels at no cost in sampling."""
    sandbox = domain.sandbox if isinstance(domain, CodeDomain) else None
    if not sandbox and params.annotate.method != "mutation":
        return []
    # Math that was given no samples is to stay unseen.
    trees = (tree for tree in read_trees(workspace.samples(split)) if sandbox or tree.rollouts)
    problems, labelled = [tree.problem for tree in trees if tree.problem.worked_solution], list[Tree]()

    async def label(problem: Problem) -> Tree:
        labels = await mutation_labels(problem, sandbox, params.annotate.mutation, Counter())
        progress.advance()
        return Tree(problem, labels=labels)

    with Progress(f"mutate {split}", len(problems), "references") as progress:
        asyncio.run(for_each(problems, label, labelled.append, params.runtime.concurrency))
    return [tree for tree in labelled if tree.labels]
