"""The report: one HTML file, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from prmflow.config.model_stages import TrainParams
from prmflow.core.files import read_json, write_text
from prmflow.core.progress import counted
from prmflow.core.steps import context_in, own_text
from prmflow.core.tree import Tree
from prmflow.domains.domain import get_domain
from prmflow.evaluation import tables
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.figures import AnswerFigures, StepFigures, read_curve, read_slices
from prmflow.evaluation.robustness import read_robustness
from prmflow.evaluation.samples import ProblemSamples
from prmflow.evaluation.slices import MIN_FAMILIES
from prmflow.pages.formulas import as_answer, embedded_font, shortened, with_formulas
from prmflow.pages.report import charts, exhibits, health, summary
from prmflow.pages.report.exhibits import first_errors, pruned
from prmflow.pages.report.summary import Status
from prmflow.workspace.folder import Workspace
from prmflow.workspace.results import stored_scores

SPLITS = ("validation", "test")
MAX_TREES = 5
# All else is of bounded size, so that these keep the file under 10 MB.
SOLUTION_BYTES, TREE_BYTES = 5_000_000, 3_000_000


def write_report(workspace: Workspace, status: Status, stale_stages: Sequence[str] = ()) -> str:
    """Returns the same page without the sections that quote the data."""
    params, calibration = workspace.params(), Calibration.load(workspace.calibration)
    scored = {split: stored_scores(workspace, split).without(calibration.problem_ids).samples for split in SPLITS}
    held_out = [problem for own in scored.values() for problem in own]
    kinds, (counts, by_source, trees) = exhibits.classify(held_out, calibration), _survey(workspace, params.train)

    templates = _templates(get_domain(params).is_preformatted)
    entries = exhibits.entries(workspace, scored, kinds, calibration.scoring)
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
        searches=AnswerFigures.read(workspace.metrics("search")),
        first_errors=StepFigures.read(workspace.metrics("steps")),
        answer_slices=read_slices(workspace.metrics("evaluate")),
        step_slices=read_slices(workspace.metrics("steps")),
        robustness=perturbed,
        more_findings=[*summary.robustness_findings(perturbed), *summary.on_corrections(workspace)],
        sources=by_source.most_common(),
        conflicts=health.count_conflicts(workspace.training_files),
        charts=_charts(workspace, held_out, calibration),
        costs=list(charts.costs(workspace)),
        checks=health.checks(workspace, counts, held_out),
        held_out=len(held_out),
        counts={kind: len(ids) for kind, ids in kinds.items()},
    )
    examples = {
        "entries": _fitting(
            (entry.render(entry=each, scoring=calibration.scoring) for each in entries), SOLUTION_BYTES
        ),
        "trees": _fitting((tree.render(root=pruned(each), problem=each.problem) for each in trees), TREE_BYTES),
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
            chosen = sorted([*chosen, (bool(first_errors(tree)), tree)], key=lambda each: not each[0])[:MAX_TREES]
    return counts, by_source, [tree for _, tree in chosen]


def _charts(workspace: Workspace, held_out: Sequence[ProblemSamples], calibration: Calibration) -> list[charts.Chart]:
    drawn, searches = [], AnswerFigures.read(workspace.metrics("search"))
    for split in SPLITS:
        if points := list(read_curve(workspace.plot(split))):
            drawn += [charts.by_samples(split, points), charts.by_tokens(split, points, searches.get(split))]
    if held_out:
        bands = charts.difficulty_bands(held_out, calibration.scoring, calibration.selection)
        drawn.append(charts.by_difficulty(bands, calibration.selection))
        drawn.append(charts.calibration(charts.score_bins(held_out, calibration.scoring)))
    return [*drawn, charts.loss(read_json(workspace.plot("loss"))["points"])]


def _fitting(pieces: Iterable[str], room: int) -> list[Markup]:
    kept = []
    for piece in pieces:
        if (size := len(piece.encode(errors="replace"))) <= room:
            kept.append(Markup(piece))
            room -= size
    return kept


def _templates(is_preformatted: bool) -> Environment:
    loader = PackageLoader("prmflow.pages.report")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    text = partial(_with_context, shortened if is_preformatted else with_formulas)
    templates.filters.update(text=text, answer=as_answer, shade=_shade, counted=counted)
    templates.globals.update(
        is_preformatted=is_preformatted, kinds=exhibits.KINDS, tables=tables, min_families=MIN_FAMILIES
    )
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
