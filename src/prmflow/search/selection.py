"""Choosing among scored solutions: training data from the best of each problem, or an answer from samples in rounds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from prmflow.core.files import Record

SELECTIONS = ("weighted_vote", "best_of_n")
FIRST_ROUND = 4
RISK = 0.1
"""Sampling stops when the remaining samples have less than this chance of changing the answer."""
SIMULATIONS = 1000
LEAST_RIVAL_SCORE = 0.1
"""So that samples which the model rejects do not settle the answer by agreeing."""


class Option(NamedTuple):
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

    best: Option
    worst: Option
    size: int = 0

    def add(self, candidate: Option) -> None:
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


class Ballot(NamedTuple):
    answer: int | None
    """Equivalent answers share a number. A sample with none is picked only if no other has one."""
    score: float


def ranked(ballots: Sequence[Ballot], selection: str) -> list[int]:
    """The samples' indices, best first. In a vote, that is the best-scored sample of the heaviest answer."""
    weights = _weights(ballots) if selection == "weighted_vote" else {}

    def merit(index: int) -> tuple[bool, float, float]:
        answer, score = ballots[index]
        return answer is not None, 0.0 if answer is None else weights.get(answer, 0.0), score

    return sorted(range(len(ballots)), key=merit, reverse=True)


def next_round(ballots: Sequence[Ballot], limit: int, selection: str, risk: float = RISK) -> int:
    """How many more to sample, or 0. Rounds grow by half, since each adds a whole reply's latency."""
    remaining = limit - len(ballots)
    if len(ballots) < FIRST_ROUND:
        return max(min(FIRST_ROUND - len(ballots), remaining), 0)
    if remaining <= 0 or chance_of_change(ballots, remaining, selection) < risk:
        return 0
    return min(len(ballots) // 2, remaining)


def chance_of_change(ballots: Sequence[Ballot], remaining: int, selection: str) -> float:
    """Future samples are taken to be like those so far, or like one more that gives a rival the best score yet."""
    weights, leader = _weights(ballots), ballots[ranked(ballots, selection)[0]].answer
    if leader is None:
        return 1.0
    rivals = {answer: weight for answer, weight in weights.items() if answer != leader}
    best = max(LEAST_RIVAL_SCORE, *(each.score for each in ballots if each.answer is not None))
    if selection == "best_of_n":
        has_new_best = remaining / (len(ballots) + remaining)
        return has_new_best * (sum(rivals.values()) + best) / (sum(weights.values()) + best)

    # Column 0 is the leader's, and column 1 the runner-up's, or that of an answer which is yet to be seen.
    columns = [leader, *sorted(rivals, key=rivals.__getitem__, reverse=True)]
    worth = np.zeros((len(ballots) + 1, max(len(columns), 2)))
    for row, (answer, score) in enumerate(ballots):
        if answer is not None:
            worth[row, columns.index(answer)] = score
    worth[-1, 1] = best
    rng = np.random.default_rng(0)
    future = rng.multinomial(remaining, rng.dirichlet(np.ones(len(worth)), SIMULATIONS))
    return float(np.mean((worth[:-1].sum(0) + future @ worth).argmax(1) != 0))


def _weights(ballots: Sequence[Ballot]) -> dict[int, float]:
    weights = defaultdict[int, float](float)
    for answer, score in ballots:
        if answer is not None:
            weights[answer] += score
    return weights
