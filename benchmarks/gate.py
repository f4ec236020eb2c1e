"""How often the gate promotes a model that is no better, and one that is: once, and over a year of weekly tests.

The models are simulated. Each scores a solution as its skill if the solution is right, plus normal noise. Half of that
noise's variance is the solution's own, and so is common to all models; the other half is the model's. `each_alone` is a
gate that tests each challenger as if it were the first.
"""

import argparse
import json
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from prmflow.config.params import RegistryParams
from prmflow.evaluation.comparison import ModelScores
from prmflow.evaluation.gate import decide
from prmflow.evaluation.intervals import bound_after_ties, lower_bound
from prmflow.evaluation.samples import ProblemSamples, Sample
from prmflow.model.scores import ScoringConfig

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

    def test(self, challenger: Scores, champion: Scores, earlier: Sequence[float] = ()) -> tuple[float, float]:
        """The gate's lead and its bound, without the guards. `whole_gate` checks that the two agree."""
        leads = self._rankings(challenger) - self._rankings(champion)
        lead = float(leads.mean())
        return lead, bound_after_ties(lead, lower_bound(leads.tolist()), len(leads), earlier, is_noisy=True)

    def whole_gate(self, challenger: Scores, champion: Scores, earlier: Sequence[float] = ()) -> bool:
        models = self._model_scores(challenger), self._model_scores(champion)
        figures = [{"ranking": lead, "ranking_to_beat": 0.0, "lead_low": 0.0} for lead in earlier]
        decision = decide(*models, "weighted_vote", RegistryParams(), earlier=figures)
        assert np.isclose(decision.figures["lead_low"], self.test(challenger, champion, earlier)[1], atol=1e-3)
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


def year(validation: Validation, weekly: Sequence[Scores], better: Scores, remembers: bool) -> dict[str, bool]:
    """The first of the equal models is the champion. `better` is tried aside, and changes nothing."""
    champion, earlier, outcome = weekly[0], list[float](), {}
    for week, challenger in enumerate(weekly[1:], start=1):
        lead, bound = validation.test(challenger, champion, earlier)
        if bound > 0:
            champion, earlier = challenger, []
        elif remembers:
            earlier.append(lead)
        if week in (4, 26, WEEKS):
            outcome[f"better_by_5_after_{week}_weeks"] = validation.test(better, champion, earlier)[1] > 0
    return outcome | {"equal_within_a_year": champion is not weekly[0]}


def figures(problems: int, trials: int) -> dict[str, float]:
    rng, outcomes = np.random.default_rng(1), []
    for _ in range(trials):
        validation = Validation(problems, rng)
        weekly = [validation.scores(CHAMPION_RANKING) for _ in range(1 + WEEKS)]
        better = {points: validation.scores(CHAMPION_RANKING + points / 100) for points in (2, 5, 10)}
        outcome = {f"better_by_{points}": validation.test(each, weekly[0])[1] > 0 for points, each in better.items()}
        outcome["equal_with_margin_-0.05"] = validation.test(weekly[1], weekly[0])[1] > -0.05
        alone = year(validation, weekly, better[5], remembers=False)
        outcome |= year(validation, weekly, better[5], remembers=True)
        outcomes.append(outcome | {f"each_alone_{name}": value for name, value in alone.items()})
    validation.whole_gate(better[5], weekly[0], [validation.test(each, weekly[0])[0] for each in weekly[1:]])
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
