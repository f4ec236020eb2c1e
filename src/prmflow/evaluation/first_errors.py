"""Whether a model has taken in the corrections that it was trained on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np

from prmflow.core.labels import whole_solution
from prmflow.core.tree import LOG, REVIEW, Label, Node, Tree, step_id
from prmflow.evaluation.figures import ClassAccuracy, ClassFigures, CorrectionFigures, StepFigures
from prmflow.evaluation.held_out import ScoredSolution
from prmflow.evaluation.intervals import pooled_estimate
from prmflow.evaluation.label_metrics import LABEL_METRICS, Scores, paired
from prmflow.evaluation.measures import calibration_errors
from prmflow.evaluation.step_metrics import (
    ScoredStep,
    hits,
    scored_steps,
    unread_steps,
    with_outcomes,
    with_step_labels,
)
from prmflow.model.scores import ScoringConfig

CLASSES = {-1: "negative", 0: "neutral", 1: "positive"}


def measure_steps(solutions: Sequence[ScoredSolution], scoring: ScoringConfig, baseline: Scores) -> StepFigures:
    """The classes are measured only where some step is labelled neutral."""
    (wrong, found), (sound, cleared) = hits(solutions, scoring).sum(0).tolist()
    steps = scored_steps(solutions, scoring)
    scores, truths = [step.score for step in steps], [step.rating >= 0 for step in steps]
    figures = StepFigures(
        problems=len({each.problem_id for each in solutions}),
        solutions=len(solutions),
        with_error=int(wrong),
        threshold=scoring.threshold,
        past_context=sum(each.is_past_context for each in solutions) or None,
        error_accuracy=found / wrong if wrong else None,
        correct_accuracy=cleared / sound if sound else None,
        steps=len(steps),
        unread_steps=len(unread_steps(solutions)) or None,
    )
    if steps:
        figures.step_accuracy = fmean(np.greater_equal(scores, scoring.threshold) == truths)
        figures.majority_class_accuracy = max(fmean(truths), 1 - fmean(truths))
        figures.calibration_error, figures.brier = calibration_errors(scores, truths)
    for metric in LABEL_METRICS:
        if pair := paired(metric, (solutions, scoring), baseline):
            ours, theirs = pair
            for name, own in ((metric, ours), (f"baseline_{metric}", theirs), (f"{metric}_lead", ours - theirs)):
                setattr(figures, name, own.estimate())
    if any(step.rating == 0 for step in steps):
        figures.classes = measure_classes(solutions, scoring)
    if any(each.is_log for each in solutions):
        _count_logs(solutions, figures)
    return figures


def _count_logs(solutions: Sequence[ScoredSolution], figures: StepFigures) -> None:
    labelled, ended = with_step_labels(solutions), with_outcomes(solutions)
    figures.logs = sum(each.is_log for each in solutions)
    figures.step_problems, figures.step_solutions = len({each.problem_id for each in labelled}), len(labelled)
    figures.unread_steps = figures.unread_steps or 0
    figures.outcome_problems = len({each.problem_id for each in ended})
    figures.passed, figures.failed = (sum(each.outcome == outcome for each in ended) for outcome in (True, False))


def measure_classes(solutions: Sequence[ScoredSolution], scoring: ScoringConfig) -> ClassFigures:
    by_problem = defaultdict(list)
    for step in scored_steps(solutions, scoring):
        by_problem[step.problem_id].append(step)
    problems, family_of = by_problem.values(), {each.problem_id: each.family for each in solutions}
    pooled = partial(pooled_estimate, families=[family_of[problem] for problem in by_problem])

    is_named = {
        rating: [[step.predicted == rating for step in own if step.rating == rating] for own in problems]
        for rating in CLASSES
    }
    counts = {rating: sum(map(len, groups)) for rating, groups in is_named.items()}
    commonest = max(counts, key=counts.__getitem__)
    gains = [[(step.predicted == step.rating) - (step.rating == commonest) for step in own] for own in problems]
    ranks = [[fmean(wins)] if (wins := _sibling_wins(own)) else [] for own in problems]
    return ClassFigures(
        **{CLASSES[key]: ClassAccuracy(steps=n, accuracy=pooled(is_named[key])) for key, n in counts.items() if n},
        accuracy=pooled([[step.predicted == step.rating for step in own] for own in problems]),
        majority_class=pooled([[step.rating == commonest for step in own] for own in problems]),
        gain=pooled(gains, lowest=-1.0),
        sibling_ranking=pooled(ranks) if any(ranks) else None,
    )


def _sibling_wins(steps: Sequence[ScoredStep]) -> list[float]:
    """A model can score well by knowing which lines have no operator to mutate. Between siblings that is no help."""
    parents: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for step in steps:
        parents[step.parent][step.rating].append(step.score)
    return [0.5 if a == b else float(a > b) for scores in parents.values() for a, b in product(scores[1], scores[-1])]


def reviewed_logs(trees: Iterable[Tree]) -> Iterator[Tree]:
    """Each reviewed step once, in logs that have no other label and that end at a reviewed step."""
    seen = set[str]()
    for tree in trees:
        paths = defaultdict[Node, list[Label]](list)
        for label in sorted(_reviews(tree), key=lambda label: -len(label.node)):
            if (step := step_id(tree.problem, node := label.node)) not in seen:
                seen.add(step)
                paths[next((path for path in paths if path[: len(node)] == node), node)].append(label)
        yield from (Tree(tree.problem, [whole_solution(path, LOG)], labels) for path, labels in paths.items())


def measure_corrections(
    reviewed: Sequence[ScoredSolution], held_out: Iterable[Tree], scoring: ScoringConfig
) -> CorrectionFigures | None:
    """`reviewed` has the scores of `reviewed_logs`. A neutral step is not wrong. None if nothing was reviewed."""
    steps, unread = scored_steps(reviewed, scoring), len(unread_steps(reviewed))
    figures = CorrectionFigures(
        reviewed=len(steps) + unread,
        agreed=sum((step.score >= scoring.threshold) == (step.rating >= 0) for step in steps),
        past_context=unread,
        held_out=len({step_id(tree.problem, label.node) for tree in held_out for label in _reviews(tree)}),
    )
    return figures if figures.reviewed or figures.held_out else None


def _reviews(tree: Tree) -> list[Label]:
    return [label for label in tree.labels if label.source == REVIEW]
