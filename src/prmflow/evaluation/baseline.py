"""What can be told of a step from its position and its words alone, and of a log from its length and its words.

Labels often leak through style: one source's solutions may all be wrong, and an agent that fails tends to go on for
longer. A model is only as good as its lead over this.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from prmflow.core.labels import LabelledSolution
from prmflow.core.steps import context_in, own_text, without_mark
from prmflow.core.tree import Tree
from prmflow.evaluation.held_out import ScoredSolution, labelled_solutions, measured_part, outcome_of, with_scores
from prmflow.evaluation.samples import Floats
from prmflow.evaluation.step_metrics import first_error_threshold
from prmflow.model.scores import ScoringConfig, StepProbabilities

FOLDS, POSITIONS = 5, 16
MAX_TRAINING_PROBLEMS = 3000
TRAINING = -1
"""The fold that is always learnt from."""


def word_baseline(trees: Sequence[Tree], training: Iterable[Tree] = ()) -> tuple[list[ScoredSolution], ScoringConfig]:
    """Logistic regressions, which are given every advantage: besides `training` they learn from the other folds of
    `trees`, and they have the threshold that is best for them."""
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
