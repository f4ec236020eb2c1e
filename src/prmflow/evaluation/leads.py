"""One model against another on the same problems. Two intervals can overlap where the paired difference is clear."""

from collections.abc import Sequence

from prmflow.evaluation.intervals import paired_gain
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.votes import accuracy, ranking
from prmflow.reward.scores import ScoringConfig

Outcomes = dict[str, dict[tuple[str, str], float]]
"""For each measure, its value on each problem, by the problem's family and id."""


def outcomes(problems: Sequence[ProblemSamples], scoring: ScoringConfig) -> Outcomes:
    by_key = {(each.family or each.id, each.id): each for each in problems}
    return {
        "ranking": {key: rank for key, each in by_key.items() if (rank := ranking(each, scoring)) is not None},
        "weighted_vote": {key: accuracy(each, "weighted_vote", len(each), scoring) for key, each in by_key.items()},
    }


def leads(own: Outcomes, other: Outcomes) -> dict[str, float]:
    """`MEASURE_lead` and its interval, on the problems that both have."""
    found: dict[str, float] = {}
    for measure, values in own.items():
        if shared := [key for key in values if key in other[measure]]:
            ours, theirs = ([each[key] for key in shared] for each in (values, other[measure]))
            found |= paired_gain(f"{measure}_lead", ours, theirs, [family for family, _ in shared])
    return found
