"""Labels for code with no sampling (HGS-PRM, Ma et al., 2023): a reference's lines, and their mutants under test."""

import asyncio
from collections import Counter

from prmflow.annotate.annotation import Annotation
from prmflow.config.annotation import Annotate, Mutation
from prmflow.problem import Problem
from prmflow.programs.mutants import mutants
from prmflow.programs.sandbox import Sandbox
from prmflow.programs.source import statements, whole_program
from prmflow.tree import Label

SOURCE = "mutation"
# A mutant of a slow reference has not failed just by being as slow.
SLOWDOWN_ALLOWED = 3


async def mutation(annotation: Annotation, params: Annotate) -> list[Label]:
    assert annotation.sandbox is not None
    return await mutation_labels(annotation.tree.problem, annotation.sandbox, params.mutation, annotation.counts)


async def mutation_labels(problem: Problem, sandbox: Sandbox, params: Mutation, counts: Counter[str]) -> list[Label]:
    """Each line of the reference is positive. Its mutants are its siblings: neutral if they pass, else negative."""
    if not problem.worked_solution:
        return []
    steps = tuple(statements(problem.worked_solution + "\n"))
    program = whole_program(problem.question, "".join(steps))
    head = program.removesuffix("".join(steps))
    reference = await asyncio.to_thread(sandbox.run, program, problem.answer)
    if not reference.passed:
        counts["references_that_failed"] += 1
        return []
    seconds = max(params.seconds, SLOWDOWN_ALLOWED * reference.seconds)

    async def label(index: int, mutant: str) -> Label:
        node = (*steps[:index], mutant)
        verdict = await asyncio.to_thread(
            sandbox.run, head + "".join(node + steps[index + 1 :]), problem.answer, seconds
        )
        counts["neutral" if verdict.passed else "negative"] += 1
        return Label(node, float(verdict.passed), 0, SOURCE, neutral=verdict.passed)

    changed = enumerate(mutants(head, steps, params.mutants_per_line, problem.id))
    labels = await asyncio.gather(*(label(index, mutant) for index, own in changed for mutant in own))
    counts["positive"] += len(steps)
    return [Label(steps[:depth], 1.0, 0, SOURCE) for depth in range(1, len(steps) + 1)] + labels
