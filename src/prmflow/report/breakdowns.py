"""Held-out results cut by score and by difficulty, and what each stage cost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prmflow.core.files import Record, read_json
from prmflow.core.progress import clock, counted
from prmflow.evaluation.figures import FIGURES_FORMAT, SLICES, AnswerFigures, Estimate
from prmflow.evaluation.intervals import pooled_estimate
from prmflow.evaluation.measures import BINS
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.votes import outcomes
from prmflow.pipeline.dvc.repro import STAGES
from prmflow.pipeline.workspace import Workspace
from prmflow.reward.scores import ScoringConfig

BANDS = {"none": 0.0, "to 25%": 0.25, "to 50%": 0.5, "to 75%": 0.75, "over 75%": 1.0}


class Band(NamedTuple):
    problems: int
    accuracies: dict[str, Estimate]


class Cost(NamedTuple):
    stage: str
    time: str
    work: str
    tokens: int | None


def score_bins(problems: Sequence[ProblemSamples], scoring: ScoringConfig) -> dict[float, Estimate]:
    """The share of right solutions in each bin, by its mean score."""
    bins = defaultdict(list)
    for problem in problems:
        scores, correct = problem.scores(scoring)[problem.is_read], problem.correct[problem.is_read]
        numbers = np.minimum((scores * BINS).astype(int), BINS - 1)
        for number in np.unique(numbers):
            bins[number].append((scores[numbers == number], correct[numbers == number].tolist(), problem.family))
    columns = (zip(*groups, strict=True) for _, groups in sorted(bins.items()))
    return {float(np.concatenate(own).mean()): pooled_estimate(correct, families) for own, correct, families in columns}


def difficulty_bands(problems: Sequence[ProblemSamples], scoring: ScoringConfig, selection: str) -> dict[str, Band]:
    bands: dict[str, list[ProblemSamples]] = {name: [] for name in BANDS}
    for problem in problems:
        share = problem.correct.mean()
        bands[next(name for name, top in BANDS.items() if share <= top)].append(problem)
    return {
        name: Band(len(own), {each: outcomes(own, each, scoring).estimate() for each in ("majority_vote", selection)})
        for name, own in bands.items()
        if own
    }


def costs(workspace: Workspace) -> Iterator[Cost]:
    for stage in STAGES:
        timing = workspace.timing(stage)
        time = clock(read_json(timing)["seconds"]) if timing.exists() else "not run here"
        work, tokens = _work(stage.partition("@")[0], read_json(workspace.metrics(stage), FIGURES_FORMAT))
        if work:
            yield Cost(stage, time, work, tokens)


def _work(stage: str, metrics: Record) -> tuple[str, int | None]:
    match stage:
        case "prepare":
            counts = {"problems": metrics["problems"], "imported labels": metrics["imported_labels"]}
            return ", ".join(f"{total:,} {name}" for name, own in counts.items() if (total := sum(own.values()))), None
        case "generate":
            return f"{metrics['solutions']:,} solutions" if metrics["solutions"] else "", metrics["tokens"]
        case "annotate":
            work = f"{metrics['rollouts']:,} rollouts, {metrics.get('labels', 0):,} labels"
            return work if metrics["rollouts"] or metrics.get("labels") else "", metrics["tokens"] + metrics[
                "judge_tokens"
            ]
        case "train" if "layer" in metrics:
            return f"{metrics['tokens_per_epoch']:,} tokens, for a head on layer {metrics['layer']}", None
        case "train":
            return f"{metrics['steps']:,} steps, {metrics['tokens_per_epoch']:,} tokens an epoch", None
    sets = [AnswerFigures.from_record(record) for name, record in metrics.items() if name != SLICES]
    if stage == "evaluate":
        return counted(sum(each.problems for each in sets), "problems reported on") if sets else "", None
    rows = [(each.problems, search.tokens) for each in sets for search in each.searches.values()]
    return f"{sum(count for count, _ in rows):,} searches" if rows else "", round(sum(a * b for a, b in rows))
