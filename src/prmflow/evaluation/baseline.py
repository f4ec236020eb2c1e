"""What can be told of a step from its position and its words alone, with no sight of the problem or other steps.

Labels often leak through style: one source's solutions may all be wrong. A model is only as good as its lead over this.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from prmflow.core.tree import Tree
from prmflow.data.labels.solutions import LabelledSolution
from prmflow.evaluation.scoring import ScoredSolution, labelled_solutions, up_to_first_error, with_scores
from prmflow.evaluation.step_metrics import first_error_threshold
from prmflow.reward.scores import ScoringConfig, StepProbabilities

FOLDS, POSITIONS = 5, 16
MAX_TRAINING_PROBLEMS = 3000


def word_baseline(trees: Sequence[Tree], training: Iterable[Tree] = ()) -> tuple[list[ScoredSolution], ScoringConfig]:
    """A logistic regression, which is given every advantage: besides `training` it learns from the other folds of
    `trees`, and it has the threshold that is best for them."""
    solutions = labelled_solutions(trees)
    known = labelled_solutions(islice(training, MAX_TRAINING_PROBLEMS))
    scores = _out_of_fold_scores(solutions, known)
    scored = [with_scores(each, StepProbabilities([scores[step] for step in _steps(each)], [])) for each in solutions]
    return scored, ScoringConfig(threshold=first_error_threshold(scored, ScoringConfig()) or ScoringConfig.threshold)


class _Step(NamedTuple):
    fold: int
    problem: str
    path: tuple[str, ...]


def _steps(solution: LabelledSolution) -> list[_Step]:
    _, path = up_to_first_error(solution)
    fold = int(solution.problem.place("baseline") * FOLDS)
    return [_Step(fold, solution.problem.id, tuple(path[:depth])) for depth in range(1, len(path) + 1)]


def _out_of_fold_scores(solutions: list[LabelledSolution], known: list[LabelledSolution]) -> dict[_Step, float]:
    from scipy.sparse import hstack
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.linear_model import LogisticRegression

    judged, learnt = (
        {step: place != each.first_error() for each in own for place, step in enumerate(_steps(each))}
        for own in (solutions, known)
    )
    steps, truths = [*judged, *learnt], np.array([*judged.values(), *learnt.values()])
    folds = np.array([*(step.fold for step in judged), *[-1] * len(learnt)])
    words = HashingVectorizer(
        token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), n_features=2**17, alternate_sign=False, norm=None
    )
    weighted = TfidfTransformer(sublinear_tf=True).fit_transform(words.transform(step.path[-1] for step in steps))
    positions = np.eye(POSITIONS)[[min(len(step.path), POSITIONS) - 1 for step in steps]]
    features, scores = hstack([weighted, positions], format="csr"), np.full(len(steps), 0.5)
    for fold in set(folds) - {-1}:
        if len(set(truths[folds != fold])) == 2:
            model = LogisticRegression(solver="liblinear", random_state=0)
            model.fit(features[folds != fold], truths[folds != fold])
            scores[folds == fold] = model.predict_proba(features[folds == fold])[:, 1]
    return dict(zip(judged, scores.tolist(), strict=False))
