"""Labels from another model: a stronger reward model, a judge, or a judge that rollouts agree with."""

import asyncio

from prmflow.annotators.annotator import Annotation, Annotator
from prmflow.annotators.monte_carlo import budget_conflicts, value_steps
from prmflow.config.data_stages import AnnotateParams
from prmflow.core.tree import TEACHER_OUTCOME, Label, Rollout, labels_up_to


async def teacher(annotation: Annotation, params: AnnotateParams) -> list[Label]:
    """The synthetic labeller of Lightman et al. (2023)."""
    assert annotation.teacher is not None
    question, solutions, labels = annotation.tree.problem.question, finished(annotation.solutions), []
    all_scored = await asyncio.gather(*(annotation.teacher.score(question, each.path) for each in solutions))
    for solution, scored in zip(solutions, all_scored, strict=True):
        error = next((index for index, score in enumerate(scored.scores) if 1 - score > params.teacher.threshold), -1)
        if len(scored.scores) < len(solution.path):
            annotation.counts["solutions_past_context"] += 1
            if error < 0:  # The error may lie in what the teacher did not read.
                if solution.is_log:
                    annotation.counts["logs_too_long"] += 1
                continue
        annotation.counts["first_errors"] += error >= 0
        if params.teacher.labels == "outcome":
            labels.append(Label(solution.path, float(error < 0), 0, TEACHER_OUTCOME))
        else:
            labels += labels_up_to(solution.path, error, "teacher")
    return labels


async def judge(annotation: Annotation, params: AnnotateParams) -> list[Label]:
    verdicts = await _verdicts(annotation)
    annotation.counts["first_errors"] += sum(error >= 0 for _, error in verdicts)
    return [label for solution, error in verdicts for label in labels_up_to(solution.path, error, "judge")]


async def consensus(annotation: Annotation, params: AnnotateParams) -> list[Label]:
    """Keeps a solution only if rollouts put its first error where the judge does (Zhang et al., 2025)."""
    labels = []
    for solution, error in await _verdicts(annotation):
        verdict = labels_up_to(solution.path, error, "consensus")
        # Steps after the judge's error cannot change whether the two agree, so they get no rollouts.
        values = await value_steps(annotation, solution, len(verdict), params.rollouts_per_probe)
        if values is None:
            annotation.counts["solutions_over_budget"] += 1
        elif [label.value > 0 for label in values] != [label.value > 0 for label in verdict]:
            annotation.counts["solutions_in_dispute"] += 1
        else:
            annotation.counts["first_errors"] += error >= 0
            labels += verdict
    return labels


async def _verdicts(annotation: Annotation) -> list[tuple[Rollout, int]]:
    assert annotation.judge is not None
    solutions = finished(annotation.solutions)
    errors = await asyncio.gather(
        *(annotation.judge.first_error(annotation.tree.problem, each.path) for each in solutions)
    )
    annotation.counts["solutions_without_verdict"] += errors.count(None)
    return [(solution, error) for solution, error in zip(solutions, errors, strict=True) if error is not None]


def finished(solutions: list[Rollout]) -> list[Rollout]:
    """The distinct finished solutions. A truncated one ends in half a step, which a labeller would mark wrong."""
    return list({each.path: each for each in solutions if each.end == "finished"}.values())


TEACHER = Annotator(teacher, needs_teacher=True)
JUDGE = Annotator(judge, needs_judge=True, gives_outcomes=False)
CONSENSUS = Annotator(
    consensus, needs_rollouts=True, needs_judge=True, gives_outcomes=False, conflicts=budget_conflicts
)
