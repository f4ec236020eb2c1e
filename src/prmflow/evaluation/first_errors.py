"""How well a model finds the first wrong step, by ProcessBench's measure (Zheng et al., 2024)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prmflow.data.labels.solutions import solutions_of
from prmflow.evaluation.diagnostics import calibration
from prmflow.evaluation.intervals import RESAMPLES
from prmflow.files import Record, digest
from prmflow.progress import Progress
from prmflow.reward.card import Card, Chances
from prmflow.reward.protocol import BatchScorer
from prmflow.tree import Tree


class LabelledStep(NamedTuple):
    place: int
    rating: int
    """-1, 0 for neutral, or 1."""
    fork: str
    """What it has in common with its siblings."""


@dataclass(frozen=True)
class Case:
    id: str
    """Of its problem."""
    chances: Chances
    first_error: int
    labelled: dict[str, LabelledStep]
    """The labelled steps up to the first error, each under a key that solutions share."""


def score_cases(trees: Sequence[Tree], model: BatchScorer, title: str) -> list[Case]:
    """A neutral step is not an error."""
    cases = []
    solutions = sorted((each for tree in trees for each in solutions_of(tree)), key=lambda each: each.problem.id)
    with Progress(title, len(solutions), "solutions") as progress:
        for problem, group in groupby(solutions, key=lambda each: each.problem.id):
            own = list(group)
            for each, chances in zip(
                own, model.chances((each.problem.question, each.steps) for each in own), strict=True
            ):
                error = each.first_error()
                labels = enumerate(each.labels[: error + 1] if error >= 0 else each.labels)
                labelled = {
                    digest(problem, label.node): LabelledStep(
                        place, -1 if place == error else int(not label.neutral), digest(label.node[:-1])
                    )
                    for place, label in labels
                    if label
                }
                cases.append(Case(problem, chances, error, labelled))
            progress.advance(len(own))
    return cases


def measure_first_errors(cases: Sequence[Case], card: Card) -> Record:
    """`f1` is the harmonic mean of the accuracies on solutions with an error and on those with none."""
    # For each problem: cases with an error, those found; cases with none, those cleared.
    tallies: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros((2, 2)))
    steps: dict[str, tuple[float, bool]] = {}
    for case in cases:
        scores = card.step_scores(case.chances)
        tallies[case.id][int(case.first_error < 0)] += 1, card.first_error(scores) == case.first_error
        steps |= {key: (scores[step.place], step.rating >= 0) for key, step in case.labelled.items()}

    counts = np.array(list(tallies.values()))
    (wrong, found), (sound, cleared) = counts.sum(0).tolist()
    figures = {"problems": len(tallies), "solutions": len(cases), "with_error": int(wrong), "threshold": card.threshold}
    if wrong:
        figures["error_accuracy"] = found / wrong
    if sound:
        figures["correct_accuracy"] = cleared / sound
    if wrong and sound:
        rng = np.random.default_rng(0)
        resampled = np.array([counts[rng.integers(len(counts), size=len(counts))].sum(0) for _ in range(RESAMPLES)])
        shares = resampled[..., 1] / np.maximum(resampled[..., 0], 1)
        low, high = np.percentile(harmonic_mean(*shares.T), [2.5, 97.5]).tolist()
        figures |= {"f1": float(harmonic_mean(found / wrong, cleared / sound)), "f1_low": low, "f1_high": high}

    scores, truths = ([step[part] for step in steps.values()] for part in (0, 1))
    figures["steps"] = len(steps)
    figures["step_accuracy"] = fmean((score >= card.threshold) == right for score, right in steps.values())
    figures["majority_class_accuracy"] = max(fmean(truths), 1 - fmean(truths))
    return figures | calibration(scores, list(map(bool, truths)))


def first_error_threshold(cases: Iterable[Case], card: Card) -> float | None:
    errors, sound = [], []
    for case in cases:
        scores = card.step_scores(case.chances)
        if case.first_error < 0:
            sound.append(min(scores))
        else:
            errors.append((scores[case.first_error], min(scores[: case.first_error], default=np.inf)))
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
    return float(cuts[np.argmax(harmonic_mean(found, 1 - np.sort(sound).searchsorted(cuts) / len(sound)))])


def harmonic_mean(a: NDArray[np.float64] | float, b: NDArray[np.float64] | float) -> NDArray[np.float64]:
    return np.asarray(2 * a * b / np.maximum(a + b, 1e-12))
