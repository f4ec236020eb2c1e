"""Labels with no sampling (HGS-PRM, Ma et al., 2023): a right solution's steps, and the domain's mutants of them."""

import asyncio
from collections.abc import Iterator
from itertools import islice

from prmflow.annotators.annotator import Annotation, Annotator
from prmflow.config.data_stages import AnnotateParams, Mutation, PolicyParams
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Label
from prmflow.domains.domain import Domain


async def mutation(annotation: Annotation, params: AnnotateParams) -> list[Label]:
    problem = annotation.tree.problem
    if not problem.worked_solution:
        return []
    labels = await mutate_reference(problem, annotation.domain, params.mutation)
    kinds = ["neutral" if label.neutral else "positive" if label.value else "negative" for label in labels]
    annotation.counts.update(kinds or ["references_without_mutants"])
    return labels


async def mutate_reference(problem: Problem, domain: Domain, params: Mutation) -> list[Label]:
    return await asyncio.to_thread(domain.mutate, problem, domain.reference_steps(problem), params)


def mutants_of_right_solutions(annotation: Annotation, params: Mutation) -> list[Label]:
    """Mutants to add to another annotator's labels. They locate an error, which an outcome does not. May block."""
    problem, labelled = annotation.tree.problem, {label.node for label in annotation.tree.labels}
    right = [each.path for each in annotation.tree.started_at(ROOT) if each.correct]
    if problem.worked_solution:
        right.append(annotation.domain.reference_steps(problem))
    mutated = filter(None, (annotation.domain.mutate(problem, steps, params) for steps in dict.fromkeys(right)))
    labels = {label.node: label for own in islice(mutated, params.right_solutions) for label in own}
    new = [label for node, label in labels.items() if node not in labelled]
    annotation.counts["mutants"] += sum(not label.value for label in new)
    return new


def _conflicts(params: AnnotateParams, policy: PolicyParams) -> Iterator[str]:
    if params.spans or policy.steps != "line":
        yield "annotate.method is mutation, which labels lines. Set policy.steps to line, and annotate.spans to null."


MUTATION = Annotator(
    mutation,
    needs_reference=True,
    labels_samples=False,
    gives_outcomes=False,
    gives_pairs=True,
    conflicts=_conflicts,
    remedy="It needs solutions with equations such as `4 * 9 = 36`, or for code, references that pass their tests. "
    "Check the `solution` column, or set annotate.method to omegaprm.",
)
