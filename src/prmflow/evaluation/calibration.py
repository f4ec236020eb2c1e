"""The choices made on one part of validation, so that the other part can judge them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

from prmflow.config.model_stages import EvaluateParams
from prmflow.core.files import read_json, write_json
from prmflow.evaluation.held_out import HeldOut, ScoredSolution
from prmflow.evaluation.intervals import is_too_few
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.step_metrics import first_error_threshold, outcome_auc, outcome_threshold
from prmflow.evaluation.votes import Outcomes, outcomes
from prmflow.model.scores import AGGREGATIONS, SCORING_FORMAT, ScoringConfig

Option = TypeVar("Option")
SELECTIONS = ("weighted_vote", "best_of_n", "filtered_vote")


@dataclass(frozen=True)
class Calibration:
    scoring: ScoringConfig
    selection: str
    """The recommended way to select an answer."""
    problem_ids: list[str]
    """The problems that these choices were made on."""

    def save(self, path: Path) -> None:
        record = {"card": self.scoring.to_record(), "picker": self.selection, "problem_ids": self.problem_ids}
        write_json(path, record, SCORING_FORMAT)

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = read_json(path, SCORING_FORMAT)
        return cls(ScoringConfig.from_record(fields["card"]), fields["picker"], fields["problem_ids"])


def calibrate(
    part: HeldOut, trained: ScoringConfig, params: EvaluateParams, suitable: Sequence[str] = tuple(AGGREGATIONS)
) -> Calibration:
    """`suitable` has the aggregations that `auto` may choose for this model, the default first."""
    aggregations = suitable if params.aggregation == "auto" else [params.aggregation]
    neutrals = [trained.neutral, "positive", "negative"] if params.neutral == "auto" else [params.neutral]
    options = [replace(trained, aggregation=name, neutral=way) for way in neutrals for name in aggregations]
    scoring = _choose({option: outcomes(part.samples, "ranking", option) for option in dict.fromkeys(options)})
    if not part.samples:
        scoring = _choose_on_logs(part.solutions, options)

    threshold = params.threshold
    if threshold is None and scoring.readout and scoring.neutral == trained.neutral:
        threshold = scoring.threshold  # It was cross-validated on all training problems, which are more than these.
    if threshold is None:
        found = first_error_threshold(part.solutions, scoring) or _outcome_threshold(part.samples, scoring)
        threshold = found or scoring.threshold
    scoring = replace(scoring, threshold=threshold)
    selection = _choose({name: outcomes(part.samples, name, scoring) for name in SELECTIONS})
    return Calibration(scoring, selection, [each.id for each in part.samples])


def _choose(results: dict[Option, Outcomes]) -> Option:
    """The first option, unless the best is measurably better. On few problems, the best is mostly the luckiest."""
    default, best = next(iter(results)), max(results, key=lambda name: sum(results[name].values))
    lead = results[best] - results[default]
    return best if not is_too_few(len(set(lead.families))) and lead.lower_bound() > 0 else default


def _choose_on_logs(solutions: Sequence[ScoredSolution], options: Sequence[ScoringConfig]) -> ScoringConfig:
    """By the same rule, on outcome AUC."""
    default, results = options[0], {option: auc for option in options if (auc := outcome_auc(solutions, option))}
    best = max(results, key=lambda option: results[option].value, default=default)
    if best == default or is_too_few(results[best].families):
        return default
    return best if (results[best] - results[default]).lower_bound() > 0 else default


def _outcome_threshold(problems: Sequence[ProblemSamples], scoring: ScoringConfig) -> float | None:
    """Where no step has a label."""
    lowest = [problem.right_and_wrong(scoring, "min") for problem in problems]
    return outcome_threshold(
        [low for right, _ in lowest for low in right.tolist()],
        [low for _, wrong in lowest for low in wrong.tolist()],
    )
