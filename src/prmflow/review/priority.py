"""How much a solution's review would teach the model. Above 0.5, the model contradicts what is known of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prmflow.review.candidates import Candidate


@dataclass(frozen=True)
class StepScores:
    scores: Sequence[float]
    """Fewer than the steps where the solution is longer than the model's context."""
    threshold: float

    @property
    def confidences(self) -> list[float]:
        """The scores, stretched so that the model's threshold is at 0.5."""
        return [self._stretched(score) for score in self.scores]

    def _stretched(self, score: float) -> float:
        if score < self.threshold:
            return score / self.threshold / 2
        return 1 - (1 - score) / max(1 - self.threshold, 1e-9) / 2


class Priority(NamedTuple):
    value: float
    reason: str
    """It gives away the outcome and the scores, so the page shows it only with them."""


def priority(candidate: Candidate, scored: StepScores | None) -> Priority:
    if scored is None or not scored.scores:
        if candidate.is_known_wrong:
            return Priority(0.45, "It is known to be wrong.")
        if candidate.correct is None and True not in candidate.verdicts:
            return Priority(0.3, "It has no outcome and no label.")
        return Priority(0.15, "")
    confidences = scored.confidences
    weakest = min(confidences)
    options = [
        _disagreement(abs(verdict - confidence), f"The model and the label disagree on step {number}.")
        for number, (verdict, confidence) in enumerate(zip(candidate.verdicts, confidences, strict=False), start=1)
        if verdict is not None
    ]
    if len(confidences) < len(candidate.steps) and weakest >= 0.5:
        # An error may lie in the steps that the model could not read, so it has given no verdict on the whole.
        options.append(priority(candidate, None))
    elif candidate.is_known_wrong:
        options.append(Priority(weakest, "It is wrong, and the model finds no error in it." if weakest >= 0.5 else ""))
    elif candidate.correct and False not in candidate.verdicts:
        options.append(_disagreement(1 - weakest, "Its outcome is right, and the model finds an error in it."))
    elif not options:
        options.append(Priority(0.5 - abs(weakest - 0.5), "Nothing is known of it but the model's scores."))
    return max(options, key=lambda option: option.value)


def _disagreement(gap: float, reason: str) -> Priority:
    """Counts for less than a convincing wrong solution, since the label may be the one at fault."""
    return Priority(0.5 + (gap - 0.5) / 4, reason) if gap > 0.5 else Priority(gap, "")
