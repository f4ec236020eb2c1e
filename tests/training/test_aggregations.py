"""Which aggregations `auto` may choose, by what a model was trained on."""

import pytest

from prmflow.config.model_stages import EvaluateParams, TrainParams
from prmflow.core.labels import labelled_path, with_outcome_labels
from prmflow.core.problem import Problem
from prmflow.core.tree import Tree
from prmflow.evaluation.calibration import calibrate
from prmflow.evaluation.held_out import HeldOut
from prmflow.evaluation.samples import ProblemSamples, Sample
from prmflow.model.scores import ScoringConfig
from prmflow.training.terms import suitable_aggregations
from support.scored_logs import log
from support.simulated import rollout


def labelled(*values):
    return labelled_path(Problem("Why?", "1"), "abcd"[: len(values)], values, "trl")


def searched():
    """The error `x` is probed twice. Each step after it is seen once."""
    tree = Tree(Problem("Why?", "1"), [rollout("", "ab", True), rollout("", "axy", False), rollout("ax", "z", False)])
    tree.labels = tree.rollout_labels()
    return tree


def chosen(trees, params):
    """On problems that `last` and `mean` happen to rank right, and the others wrong."""
    samples = [Sample(0, True, 1, [0.1, 0.9]), Sample(1, False, 1, [0.4, 0.4])]
    parts = (HeldOut(samples=[ProblemSamples(str(n), samples) for n in range(count)]) for count in (0, 40))
    suitable = suitable_aggregations(trees, TrainParams(**params))
    return {calibrate(part, ScoringConfig(), EvaluateParams(), suitable).scoring.aggregation for part in parts}


@pytest.mark.parametrize(
    ("trees", "params"),
    [
        ([labelled(1, 0), labelled(1, 1, 1)], {}),
        ([labelled(1, 0, 1, 1)], {}),
        ([labelled(1, 1)], {}),
        ([labelled(1, 0), labelled(0), labelled(0, 0, 0, 0)], {}),
        ([labelled(1, 0, 0)], {"stop_at_first_error": True}),
        ([labelled(1, 0, 0)], {"view": "last_expression"}),
        ([searched()], {"min_visits": 2}),
        ([searched()], {"loss": "pairwise"}),
        ([labelled(1, 0), searched(), searched()], {"source_weights": {"rollouts": 0}}),
    ],
)
def test_a_model_that_has_not_learnt_what_follows_an_error_is_not_read_there(trees, params):
    assert chosen(trees, params) == {"min"}


@pytest.mark.parametrize(
    ("trees", "params"),
    [
        ([labelled(1, 0, 0)], {}),
        ([searched()], {}),
        ([with_outcome_labels(log("failed", "abc", outcome=False))], {}),
        ([], {"loss": "outcome"}),
    ],
)
def test_one_that_has_may_be_read_at_its_last_step(trees, params):
    assert chosen(trees, params) == {"last"}
