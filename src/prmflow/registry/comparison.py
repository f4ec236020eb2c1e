"""Scoring a challenger and a champion, or any two models, on validation data that neither has seen.

Test is left alone, since people choose by what they see here.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import chain, islice
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.model_stages import EvaluateParams
from prmflow.config.params import Params, RegistryParams
from prmflow.core.errors import InputError
from prmflow.core.problem import read_problems
from prmflow.core.tree import Tree, read_trees, read_trees_of
from prmflow.data.formats import detect_labels, read_records
from prmflow.data.leftovers import Leftovers
from prmflow.data.logs import tell_tasks_apart
from prmflow.data.near_duplicates import Fingerprints
from prmflow.data.sources import read_file
from prmflow.domains.domain import get_domain
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.comparison import (
    Difference,
    Disagreement,
    ModelScores,
    choose_metric,
    differences,
    on_labels,
    on_samples,
)
from prmflow.evaluation.first_errors import word_baseline
from prmflow.evaluation.gate import Decision, decide, unless_gameable, with_robustness
from prmflow.evaluation.held_out import HeldOut, score_solutions, score_trees
from prmflow.evaluation.robustness import RobustnessFigures, measure_robustness
from prmflow.evaluation.votes import mixed
from prmflow.model.batcher import UNMERGED, Batcher
from prmflow.model.scores import ScoringConfig, Solution
from prmflow.registry.card import earlier_challenges
from prmflow.registry.choice import ModelChoice
from prmflow.registry.connection import Registry, open_registry
from prmflow.registry.lineage import SELECTION_TAG, scoring_of
from prmflow.registry.parents import CALIBRATION, fingerprints_of, trained_on
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import folder_scorer, workspace_scorer
from prmflow.workspace.results import mutated_trees, perturb, stored_scores

TIMED_SOLUTIONS = 8

DISAGREEMENTS = 5


async def compare_versions(
    registry: Registry, workspace: Workspace, params: Params, challenger: ModelVersion, champion: ModelVersion | None
) -> tuple[Decision, int]:
    """The challenger is the workspace's model. Also counts the problems that were left out as trained on."""
    trained, calibrated = Fingerprints(), set(Calibration.load(workspace.calibration).problem_ids)
    for version in filter(None, (challenger, champion)):
        problems, calibration_ids = problems_used(registry, version)
        trained |= problems
        calibrated |= calibration_ids

    sampled, rules, guards = stored_scores(workspace, "validation"), params.registry, params.registry.guards
    guards_f1 = guards.min_f1 is not None or (champion is not None and guards.max_f1_drop is not None)
    needs_labels = rules.judges_steps or not sampled.samples or guards_f1
    labelled = await uncalibrated_labels(workspace, params, calibrated, with_mutants=needs_labels)
    held_out = replace(sampled.without(calibrated), labelled=labelled)
    unseen = held_out.unseen(trained, params.prepare.near_duplicate)
    metric, why = choose_metric(replace(unseen, samples=sampled.samples), rules)
    rules = rules.model_copy(update={"metric": metric})
    before, after = (len(each.labelled_ids if rules.judges_steps else each.samples) for each in (held_out, unseen))
    labelled, solutions = _worth_scoring(unseen.labelled, rules), []

    if labelled:
        async with workspace_scorer(workspace, params) as model:
            solutions = await score_solutions(labelled, model, "find errors with the challenger")
    # Each is judged as registered: a version keeps the scoring config that it was given then.
    ours, theirs = ModelScores(unseen.samples, scoring_of(challenger), solutions), None
    if champion:
        # The champion's recorded figures may be from other data, so it scores these very samples.
        ids = set() if rules.judges_steps else {each.id for each in mixed(unseen.samples)}
        trees = read_trees_of(workspace.samples("validation"), ids)
        with registry.checkpoint(str(champion.version)) as folder:
            async with folder_scorer(folder, params) as model:
                scored = await score_trees(trees, len(ids), get_domain(params), model, "score the champion")
                solutions = await score_solutions(labelled, model, "find errors with the champion")
        theirs = ModelScores([own for _, own in scored], scoring_of(champion), solutions)

    def judged(rival: ModelScores | None) -> Decision:
        baseline = None
        if rival is None and rules.judges_steps and labelled:
            solutions, scoring = word_baseline(labelled, workspace.training_trees())
            baseline = ModelScores([], scoring, solutions)
        earlier = earlier_challenges(registry, challenger, champion if rival else None)
        return decide(ours, rival, challenger.tags[SELECTION_TAG], rules, baseline, earlier)

    async def robustness(
        scorer: AbstractAsyncContextManager[Batcher], scoring: ScoringConfig
    ) -> RobustnessFigures | None:
        limit = params.evaluate.perturbed_problems or EvaluateParams().perturbed_problems  # 0 spares only the report.
        async with scorer as model:
            trials = await perturb(workspace, "validation", unseen, get_domain(params), model, limit)
        return measure_robustness(trials, scoring) if trials else None

    decision = judged(theirs)
    # A champion from before the guard must not keep its place by ranking just as well as a model that passes it.
    if champion and theirs and guards.gaming and not decision.promoted and _may_replace(ours, theirs, champion, rules):
        with registry.checkpoint(str(champion.version)) as folder:
            figures = await robustness(folder_scorer(folder, params), theirs.scoring)
        if figures and figures.exploits and (as_first := judged(None)).promoted:
            decision, why = as_first, f"The champion can be gamed, and is not measurably better. {why}"
    if decision.promoted and (guards.gaming or guards.max_fooled is not None):
        figures = await robustness(workspace_scorer(workspace, params), ours.scoring)
        if guards.gaming:
            decision = unless_gameable(decision, figures)
        if decision.promoted and guards.max_fooled is not None:
            decision = with_robustness(decision, figures, guards.max_fooled)
    return replace(decision, reason=f"{decision.reason} {why}".rstrip()), before - after


def _may_replace(ours: ModelScores, theirs: ModelScores, champion: ModelVersion, rules: RegistryParams) -> bool:
    """Whether only the challenger has the output `finished`, and the champion would not beat it in turn."""
    if theirs.scoring.has_finished or not ours.scoring.has_finished:
        return False
    plain = rules.model_copy(update={"margin": 0.0})
    return decide(theirs, ours, champion.tags[SELECTION_TAG], plain).figures.get("lead_low", 1) <= 0


def problems_used(registry: Registry, version: ModelVersion) -> tuple[Fingerprints, set[str]]:
    """Those that a version was trained on, and the ids of those that it was calibrated on."""
    with registry.record(version, CALIBRATION) as calibration:
        return fingerprints_of(registry, version), set(Calibration.load(calibration).problem_ids)


async def typical_solutions(workspace: Workspace, params: Params) -> list[Solution]:
    """The longest of each of a few validation problems, as far as the model reads it, on which to time it."""
    trees = chain(read_trees(workspace.samples("validation")), read_trees(workspace.imported("validation")))
    paths = ((tree, [*(each.path for each in tree.rollouts), *(each.node for each in tree.labels)]) for tree in trees)
    found = ((tree.problem.question, max(own, key=len)) for tree, own in paths if any(own))
    async with workspace_scorer(workspace, params) as model:
        scored = await model.probabilities(solutions := list(islice(found, TIMED_SOLUTIONS)))
    read = zip(solutions, (len(each.positive) for each in scored), strict=True)
    return [(question, steps[:count]) for (question, steps), count in read if count]


def _worth_scoring(trees: Sequence[Tree], rules: RegistryParams) -> Sequence[Tree]:
    """Outcomes serve only their own metric, and a few step labels are too noisy for the guards."""
    if rules.metric == "outcome_auc":
        return trees
    labelled = [tree for tree in trees if tree.labels]
    has_enough = len({tree.problem.id for tree in labelled}) >= rules.min_problems
    return labelled if rules.judges_steps or rules.guards.labels or has_enough else []


def guard_labels(file: Path, params: Params) -> list[Tree]:
    """Read as the workspace's own data is, so that logs are cut into the steps that the model was trained on."""
    reading = params.prepare.for_other_files()
    kind, rows = detect_labels(read_file(file, reading), file, reading)
    splitter = get_domain(params).prompt(params.policy).splitter
    trees = [tree for tree, _ in read_records(kind, rows, Leftovers(), reading, splitter)]
    tell_tasks_apart(trees, [])
    return trees


async def uncalibrated_labels(
    workspace: Workspace, params: Params, calibrated: set[str], with_mutants: bool
) -> Sequence[Tree]:
    """The step labels of the problems that no threshold was set on. `calibrated` has only those with samples."""
    trees, file = list(read_trees(workspace.imported("validation"))), params.registry.guards.labels
    if with_mutants and not file:
        trees += await mutated_trees(workspace, "validation", params)
    held_out = HeldOut(labelled=trees)
    calibrated = calibrated | held_out.calibration_part(params.evaluate.tuning_share).ids
    if file:
        problems = [*(tree.problem for tree in trees), *read_problems(workspace.problems("validation"))]
        used = Fingerprints.of(each for each in problems if each.id in calibrated)
        own = HeldOut(labelled=guard_labels(workspace.root / file, params)).unseen(used, params.prepare.near_duplicate)
        # The file replaces validation's step labels, and its outcomes only if it has some.
        has_outcomes = any(log.correct is not None for tree in own.labelled for log in tree.logs)
        logs = [Tree(tree.problem, tree.logs) for tree in trees if tree.logs and not has_outcomes]
        held_out = HeldOut(labelled=[*own.labelled, *logs])
    return held_out.without(calibrated).labelled


@dataclass(frozen=True)
class SideBySide:
    names: list[str]
    left_out: int
    """Validation problems that either was trained or calibrated on."""
    differences: dict[str, Difference]
    disagreements: list[Disagreement]


async def compare_models(workspace: Workspace, models: Sequence[str]) -> SideBySide:
    if not workspace.calibration.exists():
        raise InputError(f"{workspace.root} has no held-out data yet. Make it with `prmflow run`, or `dvc pull`.")
    params, names, trained = workspace.params(), [], Fingerprints()
    calibrated = set(Calibration.load(workspace.calibration).problem_ids)
    for model in models:
        if (named := (choice := ModelChoice(workspace, model)).registered()) is None:
            trained |= trained_on(choice)
            names.append(model)
            continue
        with open_registry(workspace, named.name) as registry:
            version = registry.own_version(registry.number(named))
            problems, ids = problems_used(registry, version)
        names.append(f"models:/{named.name}/{version.version}")
        trained |= problems
        calibrated |= ids
    if names[0] == names[1]:
        raise InputError(f"Both are {names[0]}. `prmflow models list` shows the other versions.")

    sampled = stored_scores(workspace, "validation")
    labelled = await uncalibrated_labels(workspace, params, calibrated, with_mutants=True)
    unseen = replace(sampled.without(calibrated), labelled=labelled).unseen(trained, params.prepare.near_duplicate)
    if not unseen.ids:
        raise InputError("Validation has no problem that is new to both models. Add problems, and run again.")
    a, b = [await _scores(ModelChoice(workspace, name), workspace, params, unseen) for name in names]
    trees = read_trees_of(workspace.samples("validation"), {each.id for each in a.problems})
    solutions = chain(on_labels(unseen.labelled, a, b), (each for tree in trees for each in on_samples(tree, a, b)))
    # One for each problem, or a single problem's samples could fill the list.
    widest: dict[str, Disagreement] = {}
    for each in solutions:
        widest[each.problem.id] = max(widest.get(each.problem.id, each), each, key=lambda own: own.gap)
    most = nlargest(DISAGREEMENTS, (each for each in widest.values() if each.gap), key=lambda each: each.gap)
    left_out = len((sampled.ids | {tree.problem.id for tree in labelled}) - unseen.ids)
    return SideBySide(names, left_out, differences(a, b), most)


async def _scores(choice: ModelChoice, workspace: Workspace, params: Params, held_out: HeldOut) -> ModelScores:
    """One model is in memory at a time."""
    ids = {each.id for each in held_out.samples}
    async with choice.open_backend() as backend:
        scorer, trees = Batcher(backend, batch_size=UNMERGED), read_trees_of(workspace.samples("validation"), ids)
        samples = await score_trees(trees, len(ids), get_domain(params), scorer, f"score with {choice.model}")
        title = f"find errors with {choice.model}"
        solutions = await score_solutions(held_out.labelled, scorer, title) if held_out.labelled else []
    return ModelScores([own for _, own in samples], scorer.scoring, solutions)
