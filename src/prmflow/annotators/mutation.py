"""Labels with no sampling (HGS-PRM, Ma et al., 2023): a reference's lines, and their mutants."""

import asyncio
from collections import Counter
from itertools import islice

from prmflow.annotators.annotation import Annotation, labels_up_to
from prmflow.config.annotation import Annotate, Mutation
from prmflow.core.problem import Problem
from prmflow.core.steps import CALCULATOR_NOTE, split_after
from prmflow.core.tree import MUTATION, ROOT, Label, Node
from prmflow.domains.code.grading.sandbox import Sandbox
from prmflow.domains.code.mutation import mutants
from prmflow.domains.code.steps import statements, whole_program
from prmflow.domains.math.mutation import arithmetic_mutants

# A mutant of a slow reference has not failed just by being as slow.
SLOWDOWN_ALLOWED = 3


async def mutation(annotation: Annotation, params: Annotate) -> list[Label]:
    return await mutation_labels(annotation.tree.problem, annotation.sandbox, params.mutation, annotation.counts)


async def mutation_labels(
    problem: Problem, sandbox: Sandbox | None, params: Mutation, counts: Counter[str]
) -> list[Label]:
    """Each line of the reference is positive, and its mutants are its siblings. Only code comes with a sandbox."""
    if not problem.worked_solution:
        return []
    return await _of_code(problem, sandbox, params, counts) if sandbox else _of_arithmetic(problem, params, counts)


def mutants_of_right_solutions(annotation: Annotation, params: Mutation) -> list[Label]:
    """Beside another method's labels. A small policy seldom miscalculates, so its own errors do not teach that."""
    problem, labelled = annotation.tree.problem, {label.node for label in annotation.tree.labels}
    right = [each.path for each in annotation.tree.started_at(ROOT) if each.correct]
    if problem.worked_solution:
        right.append(_worked_steps(problem))
    mutated = filter(None, (_with_mutants(problem, steps, params) for steps in dict.fromkeys(right)))
    labels = {label.node: label for own in islice(mutated, params.right_solutions) for label in own}
    new = [label for node, label in labels.items() if node not in labelled]
    annotation.counts["mutants"] += sum(not label.value for label in new)
    return new


def _of_arithmetic(problem: Problem, params: Mutation, counts: Counter[str]) -> list[Label]:
    labels = _with_mutants(problem, _worked_steps(problem), params)
    counts.update(["positive" if label.value else "negative" for label in labels] or ["references_without_arithmetic"])
    return labels


def _worked_steps(problem: Problem) -> Node:
    # A note would keep the right result beside a wrong one.
    return tuple(split_after(CALCULATOR_NOTE.sub("", problem.worked_solution) + "\n", "\n"))


def _with_mutants(problem: Problem, steps: Node, params: Mutation) -> list[Label]:
    """Nothing, if no line can be made wrong."""
    changed = enumerate(arithmetic_mutants(problem.question, steps, problem.answer, params.mutants_per_line))
    wrong = [Label((*steps[:index], mutant), 0.0, 0, MUTATION) for index, own in changed for mutant in own]
    return labels_up_to(steps, -1, MUTATION) + wrong if wrong else []


async def _of_code(problem: Problem, sandbox: Sandbox, params: Mutation, counts: Counter[str]) -> list[Label]:
    """A mutant is neutral if the tests still pass, and else negative."""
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
        return Label(node, float(verdict.passed), 0, MUTATION, neutral=verdict.passed)

    changed = enumerate(mutants(head, steps, params.mutants_per_line, problem.id))
    labels = await asyncio.gather(*(label(index, mutant) for index, own in changed for mutant in own))
    counts["positive"] += len(steps)
    return labels_up_to(steps, -1, MUTATION) + labels
