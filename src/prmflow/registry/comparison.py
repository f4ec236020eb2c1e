"""Challenger and champion on the same evidence, of which neither has seen any."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.evaluation import Evaluate
from prmflow.config.params import Params
from prmflow.config.registry import Registry as GateRules
from prmflow.core.problem import read_problems
from prmflow.core.tree import Tree, read_trees, read_trees_of
from prmflow.data.fingerprints import Fingerprints
from prmflow.data.formats import detect_labels, read_records
from prmflow.data.leftovers import Leftovers
from prmflow.data.sources import read_file
from prmflow.data.tasks import tell_tasks_apart
from prmflow.domains.loading import get_domain
from prmflow.evaluation.baseline import word_baseline
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.gate import Decision, ModelScores, decide, unless_gameable, with_robustness
from prmflow.evaluation.held_out import HeldOut
from prmflow.evaluation.label_metrics import choose_metric
from prmflow.evaluation.robustness import RobustnessFigures, measure_robustness
from prmflow.evaluation.scoring import score_solutions, score_trees
from prmflow.evaluation.votes import mixed
from prmflow.pipeline.evaluation import mutated_trees, perturb, stored_scores
from prmflow.pipeline.scorer import folder_scorer, workspace_scorer
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.ancestry import CALIBRATION, fingerprints_of
from prmflow.registry.connection import Registry
from prmflow.registry.decisions import earlier_challenges
from prmflow.registry.registration import SELECTION_TAG, scoring_of
from prmflow.reward.batcher import Batcher
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import ScoringConfig

TIMED_SOLUTIONS = 8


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
        limit = params.evaluate.perturbed_problems or Evaluate().perturbed_problems  # 0 spares only the report.
        async with scorer as model:
            trials = await perturb(workspace, "validation", unseen, params, model, limit)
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


def _may_replace(ours: ModelScores, theirs: ModelScores, champion: ModelVersion, rules: GateRules) -> bool:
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


def _worth_scoring(trees: Sequence[Tree], rules: GateRules) -> Sequence[Tree]:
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
