"""How well a model tells negative, neutral and positive steps apart."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product
from statistics import fmean
from typing import NamedTuple

from prmflow.core.files import Record
from prmflow.evaluation.baseline import Baseline, beside_baseline
from prmflow.evaluation.cases import Case
from prmflow.evaluation.first_errors import measure_first_errors
from prmflow.evaluation.intervals import share_interval
from prmflow.reward.scores import ScoringConfig

CLASSES = {-1: "negative", 0: "neutral", 1: "positive"}


class _Step(NamedTuple):
    truth: int
    said: int
    score: float
    fork: str


def measure_steps(cases: Sequence[Case], scoring: ScoringConfig, baseline: Baseline) -> Record:
    """The first-error figures beside the baseline's, and those of each class where some step is labelled neutral."""
    has_neutral = any(step.rating == 0 for case in cases for step in case.labelled.values())
    figures = measure_first_errors(cases, scoring) | beside_baseline(cases, scoring, baseline)
    return figures | ({"classes": measure_classes(cases, scoring)} if has_neutral else {})


def measure_classes(cases: Sequence[Case], scoring: ScoringConfig) -> Record:
    """Beside always naming the commonest class. A step that several solutions share counts once."""
    problems: dict[str, dict[str, _Step]] = defaultdict(dict)
    for case in cases:
        read = scoring.read(case.probabilities)
        for key, step in case.labelled.items():
            problems[case.id][key] = _Step(step.rating, read.ratings[step.place], read.scores[step.place], step.fork)
    verdicts = [[(step.truth, step.said) for step in steps.values()] for steps in problems.values()]
    family_of = {case.id: case.family for case in cases}
    share = partial(share_interval, families=[family_of[problem] for problem in problems])

    figures: Record = {}
    for rating, name in CLASSES.items():
        hits = [[said == truth for truth, said in own if truth == rating] for own in verdicts]
        if steps := sum(map(len, hits)):
            figures[name] = {"steps": steps, **share("accuracy", hits)}
    commonest = max(CLASSES, key=lambda rating: figures.get(CLASSES[rating], {}).get("steps", 0))
    figures |= share("accuracy", [[said == truth for truth, said in own] for own in verdicts])
    figures |= share("majority_class", [[truth == commonest for truth, _ in own] for own in verdicts])
    gains = [[(said == truth) - (truth == commonest) for truth, said in own] for own in verdicts]
    figures |= share("gain", gains, lowest=-1.0)
    ranks = [[fmean(wins)] if (wins := _sibling_wins(steps.values())) else [] for steps in problems.values()]
    return figures | (share("sibling_ranking", ranks) if any(ranks) else {})


def _sibling_wins(steps: Iterable[_Step]) -> list[float]:
    """A model can score well by knowing which lines have no operator to mutate. Between siblings that is no help."""
    forks: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for step in steps:
        forks[step.fork][step.truth].append(step.score)
    return [0.5 if a == b else float(a > b) for scores in forks.values() for a, b in product(scores[1], scores[-1])]
