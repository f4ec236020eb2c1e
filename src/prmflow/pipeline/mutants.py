"""The step labels that mutation gives held-out problems, for the evaluate stage and the gate alike."""

from collections import Counter

from prmflow.annotators.annotator import get_annotator
from prmflow.config.params import Params
from prmflow.core.concurrency import for_each
from prmflow.core.problem import Problem
from prmflow.core.progress import Progress
from prmflow.core.tree import Tree, read_trees
from prmflow.domains.domain import Domain
from prmflow.pipeline.workspace import Workspace


async def mutated_trees(workspace: Workspace, params: Params, domain: Domain, split: str) -> list[Tree]:
    """Held-out references give step labels at no cost in sampling."""
    if not domain.grades_mutants and not get_annotator(params.annotate).needs_reference:
        return []
    # Otherwise a problem that was given no samples is to stay unseen.
    trees = (tree for tree in read_trees(workspace.samples(split)) if domain.grades_mutants or tree.rollouts)
    problems, labelled = [tree.problem for tree in trees if tree.problem.worked_solution], list[Tree]()

    async def label(problem: Problem) -> Tree:
        labels = await domain.mutate_reference(problem, params.annotate.mutation, Counter())
        progress.advance()
        return Tree(problem, labels=labels)

    with Progress(f"mutate {split}", len(problems), "references") as progress:
        await for_each(problems, label, labelled.append, params.runtime.concurrency)
    return [tree for tree in labelled if tree.labels]
