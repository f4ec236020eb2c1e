"""The report's charts, as SVG. Series differ in marker as well as in colour, and no two are red against green."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from prmflow.core.files import Record, read_json
from prmflow.core.progress import clock, counted
from prmflow.evaluation.figures import FIGURES_FORMAT, SLICES, AnswerFigures, CurvePoint, Estimate
from prmflow.evaluation.intervals import pooled_estimate
from prmflow.evaluation.measures import BINS
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.tables import method_title
from prmflow.evaluation.votes import outcomes
from prmflow.model.scores import ScoringConfig
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.folder import Workspace

BANDS = {"none": 0.0, "to 25%": 0.25, "to 50%": 0.5, "to 75%": 0.75, "over 75%": 1.0}

GREY, BLUE, ORANGE, SKY = "#555555", "#0072b2", "#e69f00", "#56b4e9"
LOOKS: dict[str, dict[str, Any]] = {
    "majority_vote": {"color": "black", "marker": "s"},
    "weighted_vote": {"color": BLUE, "marker": "o"},
    "best_of_n": {"color": ORANGE, "marker": "^"},
    "filtered_vote": {"color": SKY, "marker": "D"},
    "pass_at_n": {"color": GREY, "linestyle": ":"},
}
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "prmflow",
    "text.parse_math": False,
    "font.size": 9,
    "lines.markersize": 4,
    "errorbar.capsize": 2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eeeeee",
}
MAX_POINTS = 200


class Band(NamedTuple):
    problems: int
    accuracies: dict[str, Estimate]


class StageCost(NamedTuple):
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


def costs(workspace: Workspace) -> Iterator[StageCost]:
    for stage in STAGES:
        timing = workspace.timing(stage)
        time = clock(read_json(timing)["seconds"]) if timing.exists() else "not run here"
        work, tokens = _work(stage.partition("@")[0], read_json(workspace.metrics(stage), FIGURES_FORMAT))
        if work:
            yield StageCost(stage, time, work, tokens)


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


@dataclass
class Chart:
    title: str
    caption: str
    source: str = ""


def by_samples(split: str, points: Sequence[CurvePoint]) -> Chart:
    chart = Chart(f"Accuracy against samples, on {split}", "Bars are 95% intervals over problems.")
    counts = [point.samples for point in points]
    with _drawing(chart, "samples a problem", "accuracy") as axes:
        _curves(axes, points, counts, apart=1.015)  # So that no bar hides another.
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, list(map(str, counts)))
    return chart


def by_tokens(split: str, points: Sequence[CurvePoint], searched: AnswerFigures | None) -> Chart:
    searches, caption = {}, "Tokens are the policy's."
    if searched:
        searches = searched.searches
        caption = f"Searches ran on {counted(searched.problems, 'problems')} of this split."
    chart = Chart(f"Accuracy against tokens, on {split}", caption)
    with _drawing(chart, "generated tokens a problem", "accuracy") as axes:
        _curves(axes, points, [point.tokens for point in points])
        for (name, search), marker in zip(searches.items(), cycle("X*Pvh<>")):
            look = {"color": GREY, "marker": marker, "ms": 8, "ls": ""}
            _series(axes, [search.tokens], [search.accuracy], method_title(name), **look)
    return chart


def loss(points: Sequence[Record]) -> Chart:
    chart = Chart("Training loss", "The line is a running mean.")
    table = np.array([(point["step"], point["loss"]) for point in points], float)
    parts: list[Any] = np.array_split(table, min(len(table), MAX_POINTS))
    steps, losses = np.array([part.mean(0) for part in parts]).T
    window = np.ones(max(len(steps) // 8, 1))
    with _drawing(chart, "optimizer step", "loss") as axes:
        axes.plot(steps, losses, ".", color=SKY)
        axes.plot(steps, np.convolve(losses, window, "same") / np.convolve(np.ones(len(steps)), window, "same"), BLUE)
    return chart


def calibration(bins: Mapping[float, Estimate]) -> Chart:
    chart = Chart("Calibration", "Held-out solutions, in bins by their score.")
    with _drawing(chart, "score", "right solutions") as axes:
        axes.plot([0, 1], [0, 1], ":", color=GREY, label="calibrated")
        _series(axes, list(bins), list(bins.values()), "this model", **LOOKS["weighted_vote"])
    return chart


def by_difficulty(bands: Mapping[str, Band], selection: str) -> Chart:
    chart = Chart("Accuracy by difficulty", "Held-out problems, by how many of their samples are right.")
    with _drawing(chart, "right samples (problems)", "accuracy") as axes:
        for shift, method in ((-0.08, "majority_vote"), (0.08, selection)):
            rows = [band.accuracies[method] for band in bands.values()]
            _series(axes, np.arange(len(rows)) + shift, rows, method_title(method), **LOOKS[method], ls="")
        axes.set_xticks(range(len(bands)), [f"{name}\n({band.problems})" for name, band in bands.items()])
    return chart


def _curves(axes: Any, points: Sequence[CurvePoint], places: Sequence[float], apart: float = 1) -> None:
    for index, (method, look) in enumerate(LOOKS.items()):
        shifted = [place * apart ** (index - 2) for place in places]
        _series(axes, shifted, [point.accuracies[method] for point in points], method_title(method), **look)


def _series(axes: Any, places: Any, estimates: Sequence[Estimate], label: str, **look: Any) -> None:
    values, lows, highs = np.array([(each.value, each.low, each.high) for each in estimates]).reshape(-1, 3).T
    axes.errorbar(places, values, np.abs([values - lows, highs - values]), label=label, elinewidth=0.6, **look)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


@contextmanager
def _drawing(chart: Chart, across: str, up: str) -> Iterator[Any]:
    with matplotlib.rc_context(STYLE), io.BytesIO() as svg:
        figure = Figure(figsize=(5.2, 3.4), layout="constrained")
        yield (axes := figure.add_subplot(xlabel=across, ylabel=up))
        if axes.get_legend_handles_labels()[1]:
            figure.legend(loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
        chart.source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
