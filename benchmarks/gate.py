"""How often the gate promotes a model that is no better, and one that is: once, and over a year of weekly tests.

The models are simulated. Each scores a solution as its skill if the solution is right, plus normal noise. Half of that
noise's variance is the solution's own, and so is common to all models; the other half is the model's.
"""

import argparse
import json
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from prmflow.config.registry import Registry
from prmflow.evaluation.gate import ModelScores, decide
from prmflow.evaluation.intervals import lower_bound
from prmflow.evaluation.samples import ProblemSamples, Sample
from prmflow.reward.scores import ScoringConfig

SAMPLES, WEEKS, CHAMPION_RANKING = 8, 52, 0.8

Scores = NDArray[np.float64]


class Validation:
    """Problems that each have a right and a wrong solution."""

    def __init__(self, problems: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self._right = np.arange(SAMPLES) < rng.integers(1, SAMPLES, size=(problems, 1))
        self._common = rng.normal(size=self._right.shape)

    def scores(self, ranking: float) -> Scores:
        """By a new model that, on all problems there could be, ranks right over wrong this often."""
        noise = self._common + self._rng.normal(size=self._right.shape)
        return np.asarray(special.expit(2 * stats.norm.ppf(ranking) * self._right + noise))

    def promotes(self, challenger: Scores, champion: Scores, margin: float = 0.0) -> bool:
        """The gate's test, without the guards. `whole_gate` checks that the two agree."""
        return lower_bound((self._rankings(challenger) - self._rankings(champion)).tolist()) > margin

    def whole_gate(self, challenger: Scores, champion: Scores) -> bool:
        decision = decide(self._model_scores(challenger), self._model_scores(champion), "weighted_vote", Registry())
        assert (decision.figures["lead_low"] > 0) == self.promotes(challenger, champion)
        return decision.promoted

    def _rankings(self, scores: Scores) -> Scores:
        pairs = self._right[:, :, None] & ~self._right[:, None, :]
        return np.asarray((pairs & (scores[:, :, None] > scores[:, None, :])).sum((1, 2)) / pairs.sum((1, 2)))

    def _model_scores(self, scores: Scores) -> ModelScores:
        problems = [
            ProblemSamples(str(n), [Sample(0 if ok else 1 + i % 3, ok, 1, [row[i]]) for i, ok in enumerate(right)])
            for n, (row, right) in enumerate(zip(scores.tolist(), self._right.tolist(), strict=True))
        ]
        return ModelScores(problems, ScoringConfig())


def equal_model_promoted(problems: int, trials: int) -> float:
    rng = np.random.default_rng(0)
    sets = (Validation(problems, rng) for _ in range(trials))
    return fmean(each.whole_gate(each.scores(CHAMPION_RANKING), each.scores(CHAMPION_RANKING)) for each in sets)


def figures(problems: int, trials: int) -> dict[str, float]:
    rng, outcomes = np.random.default_rng(1), []
    for _ in range(trials):
        validation = Validation(problems, rng)
        champion = validation.scores(CHAMPION_RANKING)
        better = {points: validation.scores(CHAMPION_RANKING + points / 100) for points in (2, 5, 10)}
        outcome = {f"better_by_{points}": validation.promotes(each, champion) for points, each in better.items()}
        outcome["equal_with_margin_-0.05"] = validation.promotes(validation.scores(CHAMPION_RANKING), champion, -0.05)
        first = champion
        for _ in range(WEEKS):
            if validation.promotes(challenger := validation.scores(CHAMPION_RANKING), champion):
                champion = challenger
        outcome["equal_within_a_year"] = champion is not first
        outcome["better_by_5_after_a_year"] = validation.promotes(better[5], champion)
        outcomes.append(outcome)
    shares = {name: fmean(outcome[name] for outcome in outcomes) for name in outcomes[0]}
    return {"equal": equal_model_promoted(problems, trials), **shares}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--problems", type=int, nargs="+", default=[30, 100, 300])
    arguments = parser.parse_args()
    by_size = {problems: figures(problems, arguments.trials) for problems in arguments.problems}
    # The ratio is of the chances that a model better by 5 points and an equal one are promoted, on the largest set.
    largest = by_size[max(by_size)]
    print(
        json.dumps({"promoted": by_size, "ratio": largest["better_by_5"] / max(largest["equal"], 1 / arguments.trials)})
    )
