"""A workspace's results: measuring its model on the held-out sets, and reading scores and headline figures back."""

from collections import defaultdict
from itertools import chain

from prmflow.annotators.annotator import get_annotator
from prmflow.annotators.mutation import mutate_reference
from prmflow.config.params import Params
from prmflow.core.concurrency import for_each
from prmflow.core.files import count_records
from prmflow.core.labels import merged, read_reviews
from prmflow.core.problem import Problem, read_problems
from prmflow.core.progress import Progress
from prmflow.core.tree import Tree, read_trees_of
from prmflow.domains.domain import Domain, get_domain
from prmflow.evaluation.calibration import Calibration, calibrate
from prmflow.evaluation.figures import (
    AnswerFigures,
    Estimate,
    StepFigures,
    write_curve,
    write_figures,
)
from prmflow.evaluation.first_errors import measure_corrections, measure_steps, reviewed_logs, word_baseline
from prmflow.evaluation.held_out import HeldOut, score_solutions, score_trees, set_name, sets_of
from prmflow.evaluation.measures import measure_reranking
from prmflow.evaluation.robustness import (
    Probe,
    measure_robustness,
    pairs_in,
    read_robustness,
    score_perturbations,
)
from prmflow.evaluation.samples import read_samples, write_samples
from prmflow.evaluation.slices import slice_answers, slice_steps
from prmflow.evaluation.votes import mixed
from prmflow.model.batcher import Batcher
from prmflow.model.scores import ScoringConfig, Solution
from prmflow.training.terms import suitable_aggregations
from prmflow.workspace.folder import HELD_OUT_SPLITS, Workspace
from prmflow.workspace.models import workspace_scorer
from prmflow.workspace.parents import new_to_parent

PROBES: list[Solution] = [
    ("A crate holds 6 jars. How many jars are in 7 crates?", ["6 * 7 = 42.", "The answer is 42."]),
    ("A crate holds 6 jars. How many jars are in 7 crates?", ["6 + 7 = 13.", "So there are 13.", "The answer is 13."]),
    ("Solve 3x - 4 = 11.", ["Add 4 to both sides: 3x = 15.", "Divide by 3: x = 5.", "The answer is 5."]),
    ("Solve 3x - 4 = 11.", ["Take 4 from both sides: 3x = 7.", "The answer is 7/3."]),
    ("Which river runs through Vienna?", ["I will look up Vienna.", "It lies on the Danube.", "The Danube."]),
    ("Which river runs through Vienna?", ["I will look up Venice.", "It has no river, so it is the Rhine."]),
    ("Write last(xs), which returns a list's last item.", ["def last(xs):", "    return xs[-1]"]),
    ("Write last(xs), which returns a list's last item.", ["def last(xs):", "    return xs[len(xs)]"]),
]
"""A version must give these the scores that the workspace's model gave them. They are fixed, so none is a user's."""


async def evaluate_model(workspace: Workspace, params: Params) -> Calibration:
    """Calibrates on one part of validation, and writes the figures of the other part and of every other set."""
    domain, settings, unseen_trees = get_domain(params), params.evaluate, new_to_parent(workspace, params)
    labelled = dict[str, list[Tree]]()
    for split in HELD_OUT_SPLITS:
        labelled |= sets_of(split, unseen_trees(workspace.imported(split)))
    for split in ("validation", "test"):
        if mutated := await mutated_trees(workspace, split, params):
            labelled[split] = [*labelled.get(split, []), *mutated]
    problems, samples = defaultdict(list), defaultdict(list)
    reviews = list(reviewed_logs(read_reviews(workspace.training_files)))
    async with workspace_scorer(workspace, params) as model:
        for split in HELD_OUT_SPLITS:
            file, title = workspace.samples(split), f"evaluate on {split}"
            for problem, own in await score_trees(unseen_trees(file), count_records(file), domain, model, title):
                problems[set_name(split, problem)].append(problem)
                samples[set_name(split, problem)].append(own)
        scored = {name: await score_solutions(own, model, f"find errors in {name}") for name, own in labelled.items()}
        reviewed = await score_solutions(reviews, model, "check the corrections") if reviews else []
        sets = {
            name: HeldOut(problems[name], samples.get(name, []), labelled.get(name, []), scored.get(name, []))
            for name in ("validation", *samples, *labelled)
        }
        part = sets["validation"].calibration_part(settings.tuning_share)
        sets["validation"] = sets["validation"].judged_part(settings.tuning_share)
        limit = settings.perturbed_problems
        probes = {name: await perturb(workspace, name, own, domain, model, limit) for name, own in sets.items()}
        await model.probabilities(PROBES)  # Stores their features, so that registration loads no frozen backbone.

    trained = ScoringConfig.load(workspace.weights)
    suitable = suitable_aggregations(workspace.training_trees(), params.train, trained.has_finished)
    calibration = calibrate(part, trained, settings, suitable)
    scoring, columns = calibration.scoring, settings.slices

    answers, curves, answer_slices = {}, {}, {}
    for name in samples:
        answers[name], curves[name] = measure_reranking(sets[name].samples, scoring)
        answer_slices[name] = list(slice_answers(sets[name].samples, columns, scoring, calibration.selection))
    write_figures(workspace.metrics("evaluate"), answers, answer_slices)
    for split in ("validation", "test"):
        write_samples(workspace.scores(split), samples.get(split, []))
        write_curve(workspace.plot(split), curves.get(split, {}))

    steps, step_slices = {}, {}
    for name in labelled:
        if solutions := sets[name].solutions:
            baseline = word_baseline(sets[name].labelled, workspace.training_trees())
            steps[name] = measure_steps(solutions, scoring, baseline)
            step_slices[name] = list(slice_steps((solutions, scoring), baseline, columns))
    corrections = measure_corrections(reviewed, chain.from_iterable(labelled.values()), scoring)
    write_figures(workspace.metrics("steps"), steps, step_slices, corrections)

    robustness = {name: measure_robustness(own, scoring) for name, own in probes.items() if own}
    write_figures(workspace.metrics("robustness"), robustness)
    return calibration


async def mutated_trees(workspace: Workspace, split: str, params: Params) -> list[Tree]:
    """Held-out references give step labels at no cost in sampling."""
    domain = get_domain(params)
    if not domain.grades_mutants and not get_annotator(params.annotate).needs_reference:
        return []
    # A problem that was given no samples is to stay unseen, unless its graded mutants are what validation has.
    sampled = new_to_parent(workspace, params)(workspace.samples(split))
    trees = (tree for tree in sampled if tree.rollouts or (domain.grades_mutants and split == "validation"))
    problems, labelled = [tree.problem for tree in trees if tree.problem.worked_solution], list[Tree]()

    async def label(problem: Problem) -> Tree:
        labels = await mutate_reference(problem, domain, params.annotate.mutation)
        progress.advance()
        return Tree(problem, labels=labels)

    with Progress(f"mutate {split}", len(problems), "references") as progress:
        await for_each(problems, label, labelled.append, params.runtime.concurrency)
    return [tree for tree in labelled if tree.labels]


async def perturb(
    workspace: Workspace, name: str, held_out: HeldOut, domain: Domain, model: Batcher, limit: int
) -> list[Probe]:
    """On a set's first problems by id: those with right and wrong samples, and then those with labels."""
    file = workspace.samples(name if name in HELD_OUT_SPLITS else "extra")
    sampled = read_trees_of(file, set(sorted(each.id for each in mixed(held_out.samples))[:limit]))
    labelled = sorted(merged(held_out.labelled), key=lambda tree: tree.problem.id)
    pairs = pairs_in(chain(sampled, labelled), limit, domain)
    return await score_perturbations(pairs, domain, model, f"perturb {name}")


def stored_scores(workspace: Workspace, split: str) -> HeldOut:
    """The samples that the evaluate stage scored, with their problems."""
    problems = read_problems(workspace.problems(split))
    samples = read_samples(workspace.scores(split), problems)
    ids = {each.id for each in samples}
    return HeldOut([each for each in problems if each.id in ids], samples)


def headline(workspace: Workspace) -> dict[str, float]:
    """The number of problems, and the others in percent. A figure that was not measured is left out.

    They are validation's, since choosing between runs is tuning. Their names are short, so that a row fits 120 columns.
    """
    answers = AnswerFigures.read(workspace.metrics("evaluate")).get("validation")
    steps = StepFigures.read(workspace.metrics("steps")).get("validation")
    searches = AnswerFigures.read(workspace.metrics("search")).get("validation")
    robustness = read_robustness(workspace.metrics("robustness")).get("validation")

    figures: dict[str, Estimate | float | None] = {}
    if answers:
        reranked = answers.methods[Calibration.load(workspace.calibration).selection]
        figures |= {"vote": answers.methods["majority_vote"].accuracy, "reranked": reranked.accuracy}
        figures |= {"gain": reranked.gain, "gain_low": reranked.gain.low, "ranking": answers.ranking}
    if searches and searches.searches:
        gain = next(iter(searches.searches.values())).gain
        figures |= {"search": gain, "search_low": gain.low}
    if steps:
        figures["f1"] = steps.f1
    if steps and not answers:
        figures |= {"f1_lead": steps.f1_lead, "step_auc": steps.step_auc, "step_lead": steps.step_auc_lead}
        figures |= {"outcome_auc": steps.outcome_auc, "outcome_lead": steps.outcome_auc_lead}
    if robustness and robustness.methods:
        figures["fooled"] = robustness.methods[robustness.worst].fooled
    shares = {name: each.value if isinstance(each, Estimate) else each for name, each in figures.items()}
    problems = next((each.problems for each in (answers, steps) if each), 0)
    return {"problems": problems} | {name: round(100 * each, 1) for name, each in shares.items() if each is not None}
