"""The report: one HTML file with its charts in it, with no script and nothing to fetch."""

import base64
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, cycle
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from jinja2 import Environment
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from prmflow.config.model_stages import TrainParams
from prmflow.core.files import Record, read_json, write_text
from prmflow.core.progress import counted
from prmflow.core.steps import context_in, own_text
from prmflow.core.tree import Tree
from prmflow.domains.domain import get_domain
from prmflow.evaluation import tables
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.figures import (
    AnswerFigures,
    CurvePoint,
    Estimate,
    StepFigures,
    read_curve,
    read_slices,
    read_votes,
)
from prmflow.evaluation.intervals import pooled_estimate
from prmflow.evaluation.measures import BINS
from prmflow.evaluation.robustness import read_robustness
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.slices import MIN_FAMILIES
from prmflow.evaluation.votes import outcomes
from prmflow.model.scores import ScoringConfig
from prmflow.pages.formulas import as_answer, embedded_font, shortened, templates_in, with_formulas
from prmflow.pages.report import exhibits, health, summary
from prmflow.workspace.folder import Workspace
from prmflow.workspace.results import stored_scores

SPLITS = ("validation", "test")
MAX_TREES = 5
# All else is of bounded size, so that these keep the file under 10 MB.
SOLUTION_BYTES, TREE_BYTES = 5_000_000, 3_000_000

BANDS = {"none": 0.0, "to 25%": 0.25, "to 50%": 0.5, "to 75%": 0.75, "over 75%": 1.0}
MAX_POINTS = 200
# Series differ in marker as well as in colour, and no two are red against green.
GREY, BLUE, ORANGE, SKY = "#555555", "#0072b2", "#e69f00", "#56b4e9"
LOOKS: dict[str, dict[str, Any]] = {
    "majority_vote": {"color": "black", "marker": "s"},
    "weighted_vote": {"color": BLUE, "marker": "o"},
    "best_of_n": {"color": ORANGE, "marker": "^"},
    "filtered_vote": {"color": SKY, "marker": "D"},
    "pass_at_n": {"color": GREY, "linestyle": ":"},
}
CHART_STYLE: Any = {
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


def write_report(workspace: Workspace, status: summary.Status, stale_stages: Sequence[str] = ()) -> str:
    """Returns the same page without the sections that quote the data."""
    params, calibration = workspace.params(), Calibration.load(workspace.calibration)
    scored = {split: stored_scores(workspace, split).without(calibration.problem_ids).samples for split in SPLITS}
    held_out = [problem for own in scored.values() for problem in own]
    kinds, (counts, by_source, trees) = exhibits.classify(held_out, calibration), _survey(workspace, params.train)

    templates = _templates(get_domain(params).is_preformatted)
    entries = exhibits.entries(workspace, scored, kinds, calibration.scoring)
    searches = AnswerFigures.read(workspace.metrics("search"))
    perturbed = read_robustness(workspace.metrics("robustness"))
    entry, tree = (templates.get_template(f"{name}.html") for name in ("entry", "tree"))
    page = partial(
        templates.get_template("report.html").render,
        workspace=workspace.root.name,
        params=params,
        status=status,
        stale_stages=stale_stages,
        built_in=summary.on_builtin_problems(workspace),
        selection=calibration.selection,
        reranking=AnswerFigures.read(workspace.metrics("evaluate")),
        searches=searches,
        first_errors=StepFigures.read(workspace.metrics("steps")),
        answer_slices=read_slices(workspace.metrics("evaluate")),
        step_slices=read_slices(workspace.metrics("steps")),
        min_families=MIN_FAMILIES,
        robustness=perturbed,
        more_findings=[
            *tables.search_findings(searches),
            *summary.robustness_findings(perturbed),
            *summary.on_corrections(workspace),
        ],
        sources=health.sources_table(by_source),
        conflicts=health.count_conflicts(workspace.training_files).table(),
        charts=_charts(workspace, searches, held_out, calibration),
        costs=health.costs_table(workspace),
        checks=health.checks(workspace, counts, held_out),
        held_out=len(held_out),
        counts={kind: len(ids) for kind, ids in kinds.items()},
    )
    examples = {
        "entries": _fitting((entry.render(entry=each) for each in entries), SOLUTION_BYTES),
        "trees": _fitting((tree.render(root=exhibits.pruned(each)) for each in trees), TREE_BYTES),
    }
    font = embedded_font("".join(chain(*examples.values())))
    # A model can write half of a surrogate pair, which UTF-8 cannot hold.
    write_text(workspace.report, page(examples=examples, font=font).encode(errors="replace").decode())
    return page(examples=None)


def _survey(workspace: Workspace, params: TrainParams) -> tuple[Counter[str], Counter[tuple[str, float]], list[Tree]]:
    """The training trees' counts, their labels by source, and a few trees: those with a first error, if any has one."""
    counts, by_source, chosen = Counter[str](), Counter[tuple[str, float]](), list[tuple[bool, Tree]]()
    for tree in workspace.training_trees():
        health.count_training(tree, counts)
        health.count_sources(tree, params, by_source)
        if tree.labels and sum(has_error for has_error, _ in chosen) < MAX_TREES:
            chosen.append((bool(exhibits.first_errors(tree)), tree))
            chosen = sorted(chosen, key=lambda each: not each[0])[:MAX_TREES]
    return counts, by_source, [tree for _, tree in chosen]


def _fitting(pieces: Iterable[str], room: int) -> list[Markup]:
    kept = []
    for piece in pieces:
        if (size := len(piece.encode(errors="replace"))) <= room:
            kept.append(Markup(piece))
            room -= size
    return kept


def _templates(is_preformatted: bool) -> Environment:
    templates = templates_in("report/templates")
    text = partial(_with_context, shortened if is_preformatted else with_formulas)
    templates.filters.update(text=text, answer=as_answer, shade=_shade)
    templates.globals.update(is_preformatted=is_preformatted, kinds=exhibits.KINDS, tables=tables)
    return templates


def _with_context(show: Callable[[str], str], step: str) -> str:
    """What users and tools said stands apart from the text that was scored."""
    # The context ends by naming the next speaker, which the layout shows.
    if context := context_in(step).removesuffix("Assistant: ").removesuffix("User: ").strip():
        return Markup('<span class="context">{}</span>{}').format(shortened(context), show(own_text(step)))
    return show(own_text(step))


def _shade(score: float) -> str:
    """From orange at 0, through white, to blue at 1."""
    end, strength = (86, 170, 240) if score > 0.5 else (250, 170, 60), abs(2 * score - 1)
    return "#" + "".join(f"{round(255 + strength * (part - 255)):02x}" for part in end)


class Chart(NamedTuple):
    title: str
    caption: str
    source: str


@matplotlib.rc_context(CHART_STYLE)
def _charts(
    workspace: Workspace,
    searches: Mapping[str, AnswerFigures],
    held_out: Sequence[ProblemSamples],
    calibration: Calibration,
) -> list[Chart]:
    charts = [_by_samples(split, points) for split in SPLITS if (points := list(read_curve(workspace.plot(split))))]
    for name, searched in searches.items():
        charts.append(_by_tokens(name, searched, read_votes(workspace.plot("search"), name)))
    if held_out:
        scoring, selection = calibration.scoring, calibration.selection
        charts.append(_by_difficulty(difficulty_bands(held_out, scoring, selection), selection))
        charts.append(_by_score(score_bins(held_out, scoring)))
    return [*charts, _loss(read_json(workspace.plot("loss"))["points"])]


def _by_samples(split: str, points: Sequence[CurvePoint]) -> Chart:
    axes, counts = _axes("samples a problem", "accuracy"), [point.samples for point in points]
    for index, (method, look) in enumerate(LOOKS.items()):
        shifted = [count * 1.015 ** (index - 2) for count in counts]  # So that no bar hides another.
        _series(axes, shifted, [point.accuracies[method] for point in points], tables.method_title(method), **look)
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, list(map(str, counts)))
    return Chart(f"Accuracy against samples, on {split}", "Bars are 95% intervals over problems.", _svg(axes))


def _by_tokens(name: str, searched: AnswerFigures, votes: Mapping[str, Mapping[float, Estimate]]) -> Chart:
    axes = _axes("generated tokens a problem", "accuracy")
    for vote, curve in votes.items():
        _series(axes, list(curve), list(curve.values()), tables.method_title(vote), **LOOKS[vote])
    for (method, search), marker in zip(searched.searches.items(), cycle("X*Pvh<>")):
        look = {"color": ORANGE, "marker": marker, "ms": 8, "ls": ""}
        _series(axes, [search.tokens], [search.accuracy], tables.method_title(method), **look)
    caption = f"All on the same {counted(searched.problems, 'problems')}. Tokens are the policy's."
    return Chart(f"Search beside voting, on {name}", caption, _svg(axes))


class Band(NamedTuple):
    problems: int
    accuracies: dict[str, Estimate]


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


def _by_difficulty(bands: Mapping[str, Band], selection: str) -> Chart:
    axes = _axes("right samples (problems)", "accuracy")
    for shift, method in ((-0.08, "majority_vote"), (0.08, selection)):
        rows = [band.accuracies[method] for band in bands.values()]
        _series(axes, np.arange(len(rows)) + shift, rows, tables.method_title(method), **LOOKS[method], ls="")
    axes.set_xticks(range(len(bands)), [f"{name}\n({band.problems})" for name, band in bands.items()])
    return Chart("Accuracy by difficulty", "Held-out problems, by how many of their samples are right.", _svg(axes))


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


def _by_score(bins: Mapping[float, Estimate]) -> Chart:
    axes = _axes("score", "right solutions")
    axes.plot([0, 1], [0, 1], ":", color=GREY, label="calibrated")
    _series(axes, list(bins), list(bins.values()), "this model", **LOOKS["weighted_vote"])
    return Chart("Calibration", "Held-out solutions, in bins by their score.", _svg(axes))


def _loss(points: Sequence[Record]) -> Chart:
    table = np.array([(point["step"], point["loss"]) for point in points], float)
    parts: list[Any] = np.array_split(table, min(len(table), MAX_POINTS))
    steps, losses = np.array([part.mean(0) for part in parts]).T
    axes, window = _axes("optimizer step", "loss"), np.ones(max(len(steps) // 8, 1))
    axes.plot(steps, losses, ".", color=SKY)
    axes.plot(steps, np.convolve(losses, window, "same") / np.convolve(np.ones(len(steps)), window, "same"), BLUE)
    return Chart("Training loss", "The line is a running mean.", _svg(axes))


def _axes(across: str, up: str) -> Any:
    return Figure(figsize=(5.2, 3.4), layout="constrained").add_subplot(xlabel=across, ylabel=up)


def _series(axes: Any, places: Any, estimates: Sequence[Estimate], label: str, **look: Any) -> None:
    values, lows, highs = np.array([(each.value, each.low, each.high) for each in estimates]).reshape(-1, 3).T
    axes.errorbar(places, values, np.abs([values - lows, highs - values]), label=label, elinewidth=0.6, **look)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _svg(axes: Any) -> str:
    if axes.get_legend_handles_labels()[1]:
        axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
