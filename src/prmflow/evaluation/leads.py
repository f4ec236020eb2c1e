"""One model against another on the same problems. Two intervals can overlap where the paired difference is clear."""

from collections.abc import Sequence

from prmflow.evaluation.intervals import paired_gain
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.votes import accuracy, ranking
from prmflow.reward.card import Card

Outcomes = dict[str, dict[str, float]]
"""For each measure, its value on each problem."""


def outcomes(problems: Sequence[ProblemSamples], card: Card) -> Outcomes:
    return {
        "ranking": {each.id: rank for each in problems if (rank := ranking(each, card)) is not None},
        "weighted_vote": {each.id: accuracy(each, "weighted_vote", len(each), card) for each in problems},
    }


def leads(own: Outcomes, other: Outcomes) -> dict[str, float]:
    """`MEASURE_lead` and its interval, on the problems that both have."""
    found: dict[str, float] = {}
    for measure, values in own.items():
        if shared := [(value, other[measure][key]) for key, value in values.items() if key in other[measure]]:
            found |= paired_gain(f"{measure}_lead", *zip(*shared, strict=True))
    return found
