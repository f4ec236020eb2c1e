"""One held-out solution with its wrong step marked, for the end of a run."""

import textwrap

from prmflow.core.steps import bare
from prmflow.core.tree import read_trees_of
from prmflow.evaluation.calibration import Calibration
from prmflow.pipeline.evaluation import stored_scores
from prmflow.pipeline.workspace import Workspace

MOST_STEPS, WIDTH = 8, 100


def marked_example(workspace: Workspace) -> list[str]:
    """Of the short solutions that end wrong, the one in which the first error falls furthest below the steps before."""
    calibration = Calibration.load(workspace.calibration)
    scored = {
        each.id: each
        for each in stored_scores(workspace, "validation").without(calibration.problem_ids).samples
        if (each.is_scored & ~each.correct & (each.steps <= MOST_STEPS)).any()
    }
    found = []
    for tree in read_trees_of(workspace.samples("validation"), scored) if scored else []:
        for rollout, sample in zip(tree.rollouts, scored[tree.problem.id].samples, strict=False):
            scores = sample.step_scores(calibration.scoring)
            error = calibration.scoring.first_error(scores)
            if rollout.correct is False and error > 0 and len(scores) <= MOST_STEPS:
                found.append((min(scores[:error]) - scores[error], tree.problem, rollout.path, scores, error))
        found = [max(found, key=lambda each: each[0])] if found else []
    if not found:
        return []
    [(_, problem, steps, scores, error)] = found
    lines = [
        f"  {score:.2f}  {_shortened(step)}{'    <- first wrong step' if place == error else ''}"
        for place, (step, score) in enumerate(zip(steps, scores, strict=True))
    ]
    question = textwrap.wrap(_printable(problem.question), WIDTH, max_lines=4, placeholder=" ...")
    heading = "The model's clearest find in a held-out solution that ends wrong:"
    return ["", heading, *(f"  {line}" for line in question), *lines]


def _shortened(step: str) -> str:
    line = _printable(bare(step))
    return line if len(line) <= WIDTH else f"{line[:WIDTH]} ..."


def _printable(text: str) -> str:
    """A terminal would obey control characters."""
    return "".join(each if each.isprintable() else " " for each in text)
