"""Held-out results cut by score and by difficulty, and what each stage cost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prmflow.core.files import Record, read_json
from prmflow.core.progress import clock, counted
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.diagnostics import BINS
from prmflow.evaluation.intervals import named_interval, share_interval
from prmflow.evaluation.samples import ProblemSamples, families_of
from prmflow.evaluation.votes import accuracy
from prmflow.pipeline.dvc.repro import STAGES
from prmflow.pipeline.workspace import Workspace
from prmflow.report.summary import search_rows

BANDS = {"none": 0.0, "to 25%": 0.25, "to 50%": 0.5, "to 75%": 0.75, "over 75%": 1.0}


class Cost(NamedTuple):
    stage: str
    time: str
    work: str
    tokens: int | None


def score_bins(problems: Sequence[ProblemSamples], tuning: Calibration) -> list[Record]:
    bins = defaultdict(list)
    for problem in problems:
        scores, correct = problem.scores(tuning.scoring)[problem.is_scored], problem.correct[problem.is_scored]
        numbers = np.minimum((scores * BINS).astype(int), BINS - 1)
        for number in np.unique(numbers):
            bins[number].append((scores[numbers == number], correct[numbers == number].tolist(), problem.family))
    return [
        {"score": float(np.concatenate([scores for scores, _, _ in groups]).mean())}
        | share_interval("accuracy", [correct for _, correct, _ in groups], families=[family for *_, family in groups])
        for _, groups in sorted(bins.items())
    ]


def difficulty_bands(problems: Sequence[ProblemSamples], tuning: Calibration) -> dict[str, Record]:
    bands: dict[str, list[ProblemSamples]] = {name: [] for name in BANDS}
    for problem in problems:
        share = problem.correct.mean()
        bands[next(name for name, top in BANDS.items() if share <= top)].append(problem)
    return {
        name: {"problems": len(own)}
        | {
            method: named_interval(
                "accuracy",
                [accuracy(each, method, len(each), tuning.scoring) for each in own],
                families=families_of(own),
            )
            for method in ("majority_vote", tuning.picker)
        }
        for name, own in bands.items()
        if own
    }


def costs(workspace: Workspace) -> Iterator[Cost]:
    for stage in STAGES:
        timing = workspace.timing(stage)
        time = clock(read_json(timing)["seconds"]) if timing.exists() else "not run here"
        work, tokens = _work(stage.partition("@")[0], read_json(workspace.metrics(stage)))
        if work:
            yield Cost(stage, time, work, tokens)


def _work(stage: str, metrics: Record) -> tuple[str, int | None]:
    match stage:
        case "prepare":
            counts = {"problems": metrics["problems"], "imported labels": metrics["imported_labels"]}
            return ", ".join(f"{total:,} {name}" for name, own in counts.items() if (total := sum(own.values()))), None
        case "generate":
            return f"{metrics['solutions']:,} solutions" * bool(metrics["solutions"]), metrics["tokens"]
        case "annotate":
            work = f"{metrics['rollouts']:,} rollouts, {metrics.get('labels', 0):,} labels"
            return work, metrics["tokens"] + metrics["judge_tokens"]
        case "train" if "layer" in metrics:
            return f"{metrics['tokens_per_epoch']:,} tokens, for a head on layer {metrics['layer']}", None
        case "train":
            return f"{metrics['steps']:,} steps, {metrics['tokens_per_epoch']:,} tokens an epoch", None
        case "evaluate":
            return counted(sum(each["problems"] for each in metrics.values()), "problems reported on") * bool(
                metrics
            ), None
    rows = [
        (figures["problems"], row["tokens"]) for figures in metrics.values() for row in search_rows(figures).values()
    ]
    return f"{sum(count for count, _ in rows):,} searches" * bool(rows), round(sum(a * b for a, b in rows))
