"""What `prmflow score` and the HTTP routes say of a solution."""

from collections.abc import Sequence
from dataclasses import asdict

from prmflow.core.context import own_text
from prmflow.core.files import Record
from prmflow.reward.scores import ScoringConfig, StepProbabilities


def result_of(steps: Sequence[str], probabilities: StepProbabilities, scoring: ScoringConfig) -> Record:
    """The steps past the model's context have None for a score, so that the lists stay aligned."""
    scored = scoring.read(probabilities)
    unscored = [None] * (len(steps) - len(scored.scores))
    aligned = {"scores": [*scored.scores, *unscored], "ratings": [*scored.ratings, *unscored]}
    return {"steps": [own_text(step) for step in steps]} | asdict(scored) | aligned | {"unscored": len(unscored)}
