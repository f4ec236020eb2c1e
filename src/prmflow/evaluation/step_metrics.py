"""First-error F1, as ProcessBench defines it (Zheng et al., 2024), its best threshold, and step and outcome AUC."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from prmflow.evaluation.held_out import ScoredSolution
from prmflow.evaluation.intervals import Bootstrap, Floats
from prmflow.model.scores import ScoringConfig


class ScoredStep(NamedTuple):
    problem_id: str
    parent: str
    rating: int
    predicted: int
    score: float


def with_step_labels(solutions: Sequence[ScoredSolution]) -> list[ScoredSolution]:
    """Without the logs that have only an outcome."""
    return [each for each in solutions if each.labelled or not each.is_log]


def with_outcomes(solutions: Sequence[ScoredSolution]) -> list[ScoredSolution]:
    return [each for each in solutions if each.outcome is not None]


def unread_steps(solutions: Sequence[ScoredSolution]) -> set[str]:
    """The keys of the labelled steps that lie past the model's context."""
    cut = (each for each in solutions if each.is_past_context)
    return {key for each in cut for key, step in each.labelled.items() if step.place >= each.steps_read}


def scored_steps(
    solutions: Sequence[ScoredSolution], scoring: ScoringConfig, left_out: Container[str] = ()
) -> list[ScoredStep]:
    """A labelled step that several solutions share counts once. Unread steps do not count."""
    steps, unread = {}, unread_steps(solutions)
    for each in solutions:
        read = scoring.read(each.probabilities)
        for key, (place, rating, parent) in each.labelled.items():
            if key not in unread and key not in left_out:
                steps[key] = ScoredStep(each.problem_id, parent, rating, read.ratings[place], read.scores[place])
    return list(steps.values())


def hits(solutions: Sequence[ScoredSolution], scoring: ScoringConfig) -> Floats:
    """For each family: its solutions with an error, and those found; its solutions with none, and those cleared."""
    numbers = _family_numbers(solutions := with_step_labels(solutions))
    counts = np.zeros((len(set(numbers.values())), 2, 2))
    for each in solutions:
        is_hit = scoring.first_error(each.judged_scores(scoring)) == each.first_error
        counts[numbers[each.problem_id], int(each.first_error < 0)] += 1, is_hit
    return counts


def first_error_f1(solutions: Sequence[ScoredSolution], scoring: ScoringConfig) -> Bootstrap | None:
    """The harmonic mean of the accuracies on solutions with an error and on those with none. None without both."""
    counts = hits(solutions, scoring)

    def of_draws(draws: Floats) -> float:
        totals, right = (draws @ counts.reshape(-1, 4)).reshape(2, 2).T
        return float(_harmonic_mean(*right / np.maximum(totals, 1)))

    return Bootstrap(len(counts), of_draws) if counts[..., 0].sum(0).all() else None


def step_auc(
    solutions: Sequence[ScoredSolution], scoring: ScoringConfig, left_out: Container[str] = ()
) -> Bootstrap | None:
    """How often a right step outscores a wrong one, of any problem. It needs no threshold. None without both."""
    cases = [(step.problem_id, step.score, step.rating >= 0) for step in scored_steps(solutions, scoring, left_out)]
    return _auc(cases, _family_numbers(with_step_labels(solutions)))


def outcome_auc(solutions: Sequence[ScoredSolution], scoring: ScoringConfig) -> Bootstrap | None:
    """How often a log that passed outscores one that failed, of any problem. None without both."""
    logs = with_outcomes(solutions)
    cases = [(log.problem_id, log.score(scoring) or 0.0, bool(log.outcome)) for log in logs]
    return _auc(cases, _family_numbers(logs))


def _auc(cases: Sequence[tuple[str, float, bool]], numbers: dict[str, int]) -> Bootstrap | None:
    """Each case is its problem, its score and its truth. `numbers` has each problem's family."""
    truths = np.array([truth for _, _, truth in cases], bool)
    if truths.all() or not truths.any():
        return None
    families = np.array([numbers[problem] for problem, _, _ in cases])
    scores = np.array([score for _, score, _ in cases])
    order = scores.argsort()
    rights, wrongs = order[truths[order]], order[~truths[order]]
    below, up_to = (scores[wrongs].searchsorted(scores[rights], side) for side in ("left", "right"))
    of_rights, of_wrongs = families[rights], families[wrongs]

    def of_draws(draws: Floats) -> float:
        right, beaten = draws.take(of_rights), np.concatenate([[0], draws.take(of_wrongs).cumsum()])
        pairs = right.sum() * beaten[-1]
        return float((right * (beaten.take(below) + beaten.take(up_to))).sum() / 2 / pairs) if pairs else 0.5

    return Bootstrap(len(set(numbers.values())), of_draws)


STEP_METRICS = {"f1": first_error_f1, "step_auc": step_auc}


def first_error_threshold(solutions: Sequence[ScoredSolution], scoring: ScoringConfig) -> float | None:
    """From the step labels, or else from the outcomes of logs."""
    errors, sound = [], []
    for each in with_step_labels(solutions):
        scores = each.judged_scores(scoring)
        if each.first_error < 0:
            sound.append(min(scores))
        else:
            errors.append((scores[each.first_error], min(scores[: each.first_error], default=np.inf)))
    lowest: dict[bool | None, list[float]] = {True: [], False: []}
    for log in with_outcomes(solutions):
        lowest[log.outcome].append(min(scoring.step_scores(log.probabilities)))
    return best_threshold(errors, sound) or outcome_threshold(lowest[True], lowest[False])


def outcome_threshold(right: Sequence[float], wrong: Sequence[float]) -> float | None:
    """Best at flagging some step of wrong solutions, and none of right ones. Each is given as its lowest score."""
    return best_threshold([(low, np.inf) for low in wrong], right)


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
