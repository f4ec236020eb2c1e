import random

import pytest

from prmflow.config.model_stages import EvaluateParams
from prmflow.core.labels import labelled_path
from prmflow.core.problem import Problem
from prmflow.evaluation.calibration import calibrate
from prmflow.evaluation.first_errors import measure_steps
from prmflow.evaluation.held_out import HeldOut
from prmflow.evaluation.step_metrics import first_error_f1, first_error_threshold
from prmflow.model.scores import ScoringConfig, StepProbabilities
from support.scored_logs import scored as scored_within
from support.scorers import scored_solutions


class Literal:
    """Reads each step's score from the step."""

    def probabilities(self, solutions):
        return [StepProbabilities(list(map(float, steps)), []) for _, steps in solutions]


def scored(*solutions):
    """Each is its scores, and then its first error."""
    trees = [
        labelled_path(
            Problem(str(number), ""),
            list(map(str, scores)),
            [float(place != error) for place in range(len(scores))],
            "",
        )
        for number, (*scores, error) in enumerate(solutions)
    ]
    return scored_solutions(trees, Literal())


def measured(solutions, scoring):
    return measure_steps(solutions, scoring, (solutions, scoring))


WORKED = scored(
    (0.9, 0.2, 1),
    (0.4, 0.2, 1),
    (0.9, 0.6, 1),
    (0.1, 0.1, 0),
    (0.9, 0.8, -1),
    (0.9, 0.7, -1),
    (0.9, 0.7, -1),
    (0.9, 0.3, -1),
)


def test_a_worked_example_of_f1_and_step_accuracy():
    figures = measured(WORKED, ScoringConfig(threshold=0.5))
    assert (figures.error_accuracy, figures.correct_accuracy, figures.f1.value) == (2 / 4, 3 / 4, pytest.approx(0.6))
    assert figures.f1.low < 0.6 < figures.f1.high
    # The step after the fourth solution's error has no part in it.
    assert (figures.steps, figures.step_accuracy, figures.majority_class_accuracy) == (15, 12 / 15, 11 / 15)


def test_f1_is_zero_when_nothing_is_right_and_absent_without_both_kinds():
    assert measured(scored((0.9, 0), (0.1, -1)), ScoringConfig()).f1.value == 0
    assert measured(scored((0.9, -1)), ScoringConfig()).f1 is None


@pytest.mark.parametrize("seed", range(3))
def test_no_threshold_has_a_better_f1_than_the_calibrated_one(seed):
    rng = random.Random(seed)
    own = scored(*((*(rng.randint(1, 19) / 20 for _ in range(3)), rng.randint(-1, 2)) for _ in range(60)))
    best = max(first_error_f1(own, ScoringConfig(threshold=cut / 40)).value for cut in range(41))
    assert first_error_f1(own, ScoringConfig(threshold=first_error_threshold(own, ScoringConfig()))).value == best > 0


def test_validations_step_labels_set_the_threshold_that_is_saved():
    assert calibrate(HeldOut(solutions=WORKED), ScoringConfig(), EvaluateParams()).scoring.threshold == pytest.approx(
        0.25
    )


def test_a_step_that_was_not_read_is_not_counted_as_judged_right():
    trees = [
        labelled_path(Problem(f"Why {name}?", ""), ["0.8", "0.2", name], [1, 1, 1], "trl") for name in ("0.1", "0.3")
    ]
    solutions = scored_within(*trees, context=2)
    figures = measure_steps(solutions, ScoringConfig(), (solutions, ScoringConfig()))
    assert (figures.steps, figures.unread_steps, figures.step_accuracy) == (4, 2, 0.5)
