"""First-error F1, as ProcessBench defines it (Zheng et al., 2024), the threshold that is best for it, and step AUC."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from prmflow.evaluation.intervals import Bootstrap
from prmflow.evaluation.samples import Floats
from prmflow.evaluation.scoring import ScoredSolution
from prmflow.reward.scores import ScoringConfig


class ScoredStep(NamedTuple):
    problem_id: str
    parent: str
    rating: int
    predicted: int
    score: float


def scored_steps(solutions: Sequence[ScoredSolution], scoring: ScoringConfig) -> list[ScoredStep]:
    """A labelled step that several solutions share counts once."""
    steps = {}
    for each in solutions:
        read = scoring.read(each.probabilities)
        for key, (place, rating, parent) in each.labelled.items():
            steps[key] = ScoredStep(each.problem_id, parent, rating, read.ratings[place], read.scores[place])
    return list(steps.values())


def hits(solutions: Sequence[ScoredSolution], scoring: ScoringConfig) -> Floats:
    """For each family: its solutions with an error, and those found; its solutions with none, and those cleared."""
    numbers = _family_numbers(solutions)
    counts = np.zeros((len(set(numbers.values())), 2, 2))
    for each in solutions:
        is_hit = scoring.first_error(scoring.step_scores(each.probabilities)) == each.first_error
        counts[numbers[each.problem_id], int(each.first_error < 0)] += 1, is_hit
    return counts


def first_error_f1(solutions: Sequence[ScoredSolution], scoring: ScoringConfig) -> Bootstrap | None:
    """The harmonic mean of the accuracies on solutions with an error and on those with none. None without both."""
    counts = hits(solutions, scoring)

    def of_draws(draws: Floats) -> float:
        totals, right = (draws @ counts.reshape(-1, 4)).reshape(2, 2).T
        return float(_harmonic_mean(*right / np.maximum(totals, 1)))

    return Bootstrap(len(counts), of_draws) if counts[..., 0].sum(0).all() else None


def step_auc(solutions: Sequence[ScoredSolution], scoring: ScoringConfig) -> Bootstrap | None:
    """How often a right step outscores a wrong one, of any problem. It needs no threshold. None without both."""
    numbers, steps = _family_numbers(solutions), scored_steps(solutions, scoring)
    truths = np.array([step.rating >= 0 for step in steps])
    if truths.all() or not truths.any():
        return None
    families = np.array([numbers[step.problem_id] for step in steps])
    _, ranks = np.unique([step.score for step in steps], return_inverse=True)

    def of_draws(draws: Floats) -> float:
        right, wrong = (np.bincount(ranks, draws[families] * kind) for kind in (truths, ~truths))
        pairs = right.sum() * wrong.sum()
        return float(right @ (wrong.cumsum() - wrong / 2) / pairs) if pairs else 0.5

    return Bootstrap(len(set(numbers.values())), of_draws)


STEP_METRICS = {"f1": first_error_f1, "step_auc": step_auc}


def first_error_threshold(solutions: Iterable[ScoredSolution], scoring: ScoringConfig) -> float | None:
    errors, sound = [], []
    for each in solutions:
        scores = scoring.step_scores(each.probabilities)
        if each.first_error < 0:
            sound.append(min(scores))
        else:
            errors.append((scores[each.first_error], min(scores[: each.first_error], default=np.inf)))
    return best_threshold(errors, sound)


def best_threshold(errors: Sequence[tuple[float, float]], sound: Sequence[float]) -> float | None:
    """The cut with the best F1. An error (low, high) is found by low < cut <= high; a sound solution, given as its
    lowest score, is cleared by a cut up to that. None without both kinds."""
    levels = np.unique([level for level in (*np.ravel(errors), *sound) if level < np.inf])
    if not errors or not sound or len(levels) < 2:
        return None
    cuts = (levels[:-1] + levels[1:]) / 2
    lows, highs = np.sort([low for low, _ in errors]), np.sort([max(low, high) for low, high in errors])
    found = (lows.searchsorted(cuts) - highs.searchsorted(cuts)) / len(errors)
    return float(cuts[np.argmax(_harmonic_mean(found, 1 - np.sort(sound).searchsorted(cuts) / len(sound)))])


def _harmonic_mean(a: Floats | float, b: Floats | float) -> Floats:
    return np.asarray(2 * a * b / np.maximum(a + b, 1e-12))


def _family_numbers(solutions: Sequence[ScoredSolution]) -> dict[str, int]:
    """By problem."""
    families, numbers = {each.problem_id: each.family for each in solutions}, dict[str, int]()
    return {problem: numbers.setdefault(families[problem], len(numbers)) for problem in sorted(families)}
