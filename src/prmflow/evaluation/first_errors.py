"""How well a model finds the first wrong step, beside a baseline that knows only positions, lengths and words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from prmflow.core.labels import LabelledSolution, whole_solution
from prmflow.core.steps import context_in, own_text, without_mark
from prmflow.core.tree import LOG, REVIEW, Label, Node, Tree, step_id
from prmflow.evaluation.comparison import LABEL_METRICS, Scores, paired
from prmflow.evaluation.figures import ClassAccuracy, ClassFigures, CorrectionFigures, StepFigures
from prmflow.evaluation.held_out import ScoredSolution, labelled_solutions, measured_part, outcome_of, with_scores
from prmflow.evaluation.intervals import Floats, pooled_estimate
from prmflow.evaluation.measures import calibration_errors
from prmflow.evaluation.step_metrics import (
    ScoredStep,
    first_error_threshold,
    hits,
    scored_steps,
    unread_steps,
    with_outcomes,
    with_step_labels,
)
from prmflow.model.scores import ScoringConfig, StepProbabilities

FOLDS, POSITIONS = 5, 16
MAX_TRAINING_PROBLEMS = 3000
TRAINING = -1
"""The fold that is always learnt from."""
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


def word_baseline(trees: Sequence[Tree], training: Iterable[Tree] = ()) -> tuple[list[ScoredSolution], ScoringConfig]:
    """Labels often leak through style: one source's solutions may all be wrong, and an agent that fails tends to go on
    for longer. A model is only as good as its lead over these logistic regressions. They are given every advantage:
    besides `training` they learn from the other folds of `trees`, and they have the threshold that is best for them.
    """
    solutions = labelled_solutions(trees)
    known = labelled_solutions(islice(training, MAX_TRAINING_PROBLEMS))
    of_steps, of_logs, scored = _step_scores(solutions, known), iter(_log_scores(solutions, known)), []
    for each in solutions:
        own = with_scores(each, StepProbabilities([of_steps.get(step, 1.0) for step in _steps(each)], []))
        scored.append(own if own.outcome is None else replace(own, whole_score=next(of_logs)))
    return scored, ScoringConfig(threshold=first_error_threshold(scored, ScoringConfig()) or ScoringConfig.threshold)


class _Step(NamedTuple):
    fold: int
    problem: str
    path: tuple[str, ...]


def _fold(solution: LabelledSolution) -> int:
    return int(solution.problem.place("baseline") * FOLDS)


def _steps(solution: LabelledSolution) -> list[_Step]:
    (_, path), fold = measured_part(solution), _fold(solution)
    return [_Step(fold, solution.problem.id, tuple(path[:depth])) for depth in range(1, len(path) + 1)]


def _truths(solutions: list[LabelledSolution]) -> dict[_Step, bool]:
    """An unlabelled step of a log is neither right nor wrong."""
    truths = {}
    for each in solutions:
        for step, label, is_right in zip(_steps(each), each.labels, each.verdicts(), strict=False):
            if label or not each.is_log:
                truths[step] = is_right
    return truths


def _step_scores(solutions: list[LabelledSolution], known: list[LabelledSolution]) -> dict[_Step, float]:
    if not (judged := _truths(solutions)):
        return {}
    learnt = _truths(known)
    steps, folds = [*judged, *learnt], [*(step.fold for step in judged), *[TRAINING] * len(learnt)]
    texts, positions = (step.path[-1] for step in steps), _one_hot([len(step.path) for step in steps])
    scores = out_of_fold(texts, positions, [*judged.values(), *learnt.values()], folds)
    return dict(zip(judged, scores, strict=False))


def _log_scores(solutions: list[LabelledSolution], known: list[LabelledSolution]) -> list[float]:
    """Of each solution that has an outcome."""
    judged, learnt = ([each for each in own if outcome_of(each) is not None] for own in (solutions, known))
    if not judged:
        return []
    logs, folds = [*judged, *learnt], [*map(_fold, judged), *[TRAINING] * len(learnt)]
    characters = [[sum(len(part(step)) for step in log.steps) for part in (own_text, context_in)] for log in logs]
    steps = [len(log.steps) for log in logs]
    lengths = np.log1p(np.column_stack([steps, characters]))
    lengths = np.hstack([(lengths - lengths.mean(0)) / lengths.std(0).clip(1e-6), _one_hot(steps)])
    texts, outcomes = ("\n".join(log.steps) for log in logs), [bool(outcome_of(log)) for log in logs]
    # Unbalanced, a fold of many passes is scored by a model that saw few, which pushes the AUC over all folds down.
    return out_of_fold(texts, lengths, outcomes, folds, class_weight="balanced")[: len(judged)]


def _one_hot(counts: Sequence[int]) -> Floats:
    return np.eye(POSITIONS)[[min(count, POSITIONS) - 1 for count in counts]]


def out_of_fold(
    texts: Iterable[str], others: Floats, truths: list[bool], folds: list[int], class_weight: str | None = None
) -> list[float]:
    from scipy.sparse import hstack
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.linear_model import LogisticRegression

    words = HashingVectorizer(
        token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), n_features=2**17, alternate_sign=False, norm=None
    )
    weighted = TfidfTransformer(sublinear_tf=True).fit_transform(words.transform(map(without_mark, texts)))
    features, scores, targets = hstack([weighted, others], format="csr"), np.full(len(truths), 0.5), np.array(truths)
    for fold in set(folds) - {TRAINING}:
        is_judged = np.equal(folds, fold)
        if len(set(targets[~is_judged])) == 2:
            model = LogisticRegression(solver="liblinear", random_state=0, class_weight=class_weight)
            model.fit(features[~is_judged], targets[~is_judged])
            scores[is_judged] = model.predict_proba(features[is_judged])[:, 1]
    return list(scores.tolist())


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
