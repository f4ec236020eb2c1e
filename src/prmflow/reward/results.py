"""What `prmflow score` and the HTTP routes say of a solution."""

from collections.abc import Sequence
from dataclasses import asdict

from prmflow.core.context import own_text
from prmflow.core.files import Record
from prmflow.reward.scores import ScoringConfig, StepProbabilities


def result_of(steps: Sequence[str], probabilities: StepProbabilities, scoring: ScoringConfig, is_whole: bool) -> Record:
    texts, read = [own_text(step) for step in steps], len(probabilities.positive)
    scored = scoring.read(probabilities, len(steps), is_whole)
    return {"steps": texts[:read]} | asdict(scored) | {"unscored": texts[read:]}
