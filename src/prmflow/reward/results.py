"""What `prmflow score` and the HTTP routes say of a solution."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from prmflow.core.context import own_text
from prmflow.core.files import Record
from prmflow.reward.scores import ScoringConfig, StepProbabilities, solution_score


def result_of(
    steps: Sequence[str],
    probabilities: StepProbabilities,
    scoring: ScoringConfig,
    is_whole: bool,
    turns: Mapping[int, range] | None = None,
) -> Record:
    """`turns` has the steps of each message of a chat."""
    texts, read = [own_text(step) for step in steps], len(probabilities.positive)
    scored = scoring.read(probabilities, len(steps), is_whole)
    result = {"steps": texts[:read]} | asdict(scored) | {"unscored": texts[read:]}
    if turns is not None:
        result["turns"] = [
            {
                "message": message,
                "score": solution_score(scored.scores[own.start : own.stop], scoring.aggregation, own.stop > read),
            }
            for message, own in turns.items()
        ]
    return result
