"""The choices made on one part of validation, so that the other part can judge them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

from prmflow.config.evaluation import Evaluate
from prmflow.core.files import read_json, write_json
from prmflow.core.problem import Problem
from prmflow.evaluation.cases import Case
from prmflow.evaluation.first_errors import best_threshold, first_error_threshold
from prmflow.evaluation.intervals import lower_bound
from prmflow.evaluation.samples import ProblemSamples, families_of
from prmflow.evaluation.votes import accuracy, mixed, ranking
from prmflow.reward.scores import AGGREGATIONS, SCORING_FORMAT, ScoringConfig

Option = TypeVar("Option")


@dataclass(frozen=True)
class Calibration:
    scoring: ScoringConfig
    picker: str
    """The recommended way to pick an answer."""
    problem_ids: list[str]
    """The problems that these choices were made on."""

    def untouched(self, problems: Iterable[ProblemSamples]) -> list[ProblemSamples]:
        used = set(self.problem_ids)
        return [problem for problem in problems if problem.id not in used]

    def save(self, path: Path) -> None:
        write_json(
            path,
            {"card": self.scoring.to_record(), "picker": self.picker, "problem_ids": self.problem_ids},
            self.scoring.format,
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = read_json(path, SCORING_FORMAT)
        return cls(ScoringConfig.from_record(fields["card"]), fields["picker"], fields["problem_ids"])


def tuning_ids(problems: Sequence[Problem], share: float) -> set[str]:
    """Chosen by hash, so that a problem keeps its part as data is added. One problem is always left to report on."""
    ids = [problem.id for problem in problems if problem.place("tuning") < share]
    return set(ids[: len(problems) - 1])


def calibrate(
    problems: Sequence[ProblemSamples], cases: Sequence[Case], scoring: ScoringConfig, params: Evaluate
) -> Calibration:
    """`cases` are solutions with step labels, if validation has any."""
    aggregations = list(AGGREGATIONS) if params.aggregation == "auto" else [params.aggregation]
    neutrals = dict.fromkeys(
        [scoring.neutral, "positive", "negative"] if params.neutral == "auto" else [params.neutral]
    )
    cards = [replace(scoring, aggregation=name, neutral=neutral) for neutral in neutrals for name in aggregations]
    trained = scoring
    ranks = {scoring: [rank for each in problems if (rank := ranking(each, scoring)) is not None] for scoring in cards}
    scoring = _choose(ranks, mixed(problems))

    threshold = params.threshold
    if threshold is None and scoring.readout and scoring.neutral == trained.neutral:
        threshold = scoring.threshold  # It was cross-validated on all training problems, which are more than these.
    if threshold is None:
        threshold = first_error_threshold(cases, scoring) or _outcome_threshold(problems, scoring) or scoring.threshold
    scoring = replace(scoring, threshold=threshold)
    pickers = ("weighted_vote", "best_of_n", "filtered_vote")
    accuracies = {name: [accuracy(each, name, len(each), scoring) for each in problems] for name in pickers}
    picker = _choose(accuracies, problems)
    return Calibration(scoring, picker, [each.id for each in problems])


def _choose(results: dict[Option, list[float]], problems: Sequence[ProblemSamples]) -> Option:
    """The first option, unless the best is measurably better. On few problems, the best is mostly the luckiest."""
    default, best = next(iter(results)), max(results, key=lambda name: sum(results[name]))
    leads = [own - other for own, other in zip(results[best], results[default], strict=True)]
    return best if leads and lower_bound(leads, families_of(problems)) > 0 else default


def _outcome_threshold(problems: Sequence[ProblemSamples], scoring: ScoringConfig) -> float | None:
    """Where no step has a label: best at flagging some step of wrong solutions, and none of right ones."""
    lowest = [problem.right_and_wrong(scoring, "min") for problem in problems]
    return best_threshold(
        [(low, math.inf) for _, wrong in lowest for low in wrong.tolist()],
        [low for right, _ in lowest for low in right.tolist()],
    )
