"""Choosing training data from scored solutions: the best of each problem, or a chosen and a rejected one."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prmflow.core.files import Record


class Candidate(NamedTuple):
    id: Any
    prompt: list[Record]
    completion: list[Record]
    tools: list[Record] | None
    score: float
    is_wrong: bool = False
    """Its answer was checked, and is wrong or missing. Its score is then 0."""


@dataclass
class Group:
    """The extremes of one problem's solutions so far. Of equals, the first stays."""

    best: Candidate
    worst: Candidate
    size: int = 0

    def add(self, candidate: Candidate) -> None:
        self.best = max(self.best, candidate, key=lambda each: (not each.is_wrong, each.score))
        self.worst = min(self.worst, candidate, key=lambda each: each.score)
        self.size += 1


@dataclass
class Selector:
    to: str
    min_score: float = 0.0
    min_gap: float = 0.0
    answer_column: str | None = None
    left_out: Counter[str] = field(default_factory=Counter)
    """How many solutions were left out, for each reason."""

    def select(self, group: Group) -> Record | None:
        """A row in TRL's conversational format."""
        if reason := self._objection(group):
            self.left_out[reason] += group.size
            return None
        best, worst = group.best, group.worst
        row = {"id": best.id, "prompt": best.prompt}
        if self.to == "sft":
            self.left_out["outscored by another solution of their problem"] += group.size - 1
            row |= {"completion": best.completion, "score": best.score}
        else:
            self.left_out["between the best and the worst of their problem"] += group.size - 2
            row |= {"chosen": best.completion, "rejected": worst.completion, "chosen_id": best.id}
            row |= {"rejected_id": worst.id, "chosen_score": best.score, "rejected_score": worst.score}
        return row | ({"tools": best.tools} if best.tools else {})

    def _objection(self, group: Group) -> str | None:
        if group.best.is_wrong:
            return "of a problem with no right answer among them"
        if group.best.score < self.min_score:
            return "of a problem whose best scores under --min-score"
        if self.to == "sft":
            return None
        if group.size == 1:
            return "the only scored solution of their problem"
        # In a batch, two copies of one text can score a rounding error apart.
        if group.best.score == group.worst.score or group.best.completion == group.worst.completion:
            return "of a problem whose solutions all score the same"
        if group.best.score - group.worst.score < self.min_gap:
            return "of a problem whose best and worst are closer than --min-gap"
        return None
