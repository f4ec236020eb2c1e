"""Scoring a challenger and a champion, or any two models, on validation data that neither has seen.

Test is left alone, since people choose by what they see here.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.model_stages import EvaluateParams
from prmflow.config.params import Params, RegistryParams
from prmflow.core.errors import InputError
from prmflow.core.problem import read_problems
from prmflow.core.tree import Tree, read_trees, read_trees_of
from prmflow.data.formats import detect_labels, read_records
from prmflow.data.logs import tell_tasks_apart
from prmflow.data.near_duplicates import Fingerprints
from prmflow.data.rows import Leftovers
from prmflow.data.sources import read_file
from prmflow.domains.domain import get_domain
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.comparison import (
    Difference,
    Disagreement,
    ModelScores,
    choose_metric,
    differences,
    disagreements,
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


class _Validation:
    """The evidence that models are compared on, and the problems that must stay out of it."""

    def __init__(self, workspace: Workspace, params: Params) -> None:
        self._workspace, self._params, self._domain = workspace, params, get_domain(params)
        self.sampled = stored_scores(workspace, "validation")
        self.trained, self._calibrated = Fingerprints(), set(Calibration.load(workspace.calibration).problem_ids)

    def leave_out(self, registry: Registry, version: ModelVersion) -> None:
        """The problems that a version was trained or calibrated on."""
        self.trained |= fingerprints_of(registry, version)
        with registry.record(version, CALIBRATION) as file:
            self._calibrated.update(Calibration.load(file).problem_ids)

    async def gather(self, with_mutants: bool) -> tuple[HeldOut, HeldOut]:
        """What no model was calibrated on, and the part of that which none was trained on either."""
        labelled = await uncalibrated_labels(self._workspace, self._params, self._calibrated, with_mutants)
        held_out = replace(self.sampled.without(self._calibrated), labelled=labelled)
        return held_out, held_out.unseen(self.trained, self._params.prepare.near_duplicate)

    async def scores(self, part: HeldOut, model: Batcher, scoring: ScoringConfig, name: str) -> ModelScores:
        ids = {each.id for each in part.samples}
        trees = read_trees_of(self._workspace.samples("validation"), ids)
        samples = await score_trees(trees, len(ids), self._domain, model, f"score with {name}")
        solutions = await score_solutions(part.labelled, model, f"find errors with {name}")
        return ModelScores([own for _, own in samples], scoring, solutions)

    async def robustness(self, part: HeldOut, model: Batcher, scoring: ScoringConfig) -> RobustnessFigures | None:
        # A limit of 0 spares only the report.
        limit = self._params.evaluate.perturbed_problems or EvaluateParams().perturbed_problems
        trials = await perturb(self._workspace, "validation", part, self._domain, model, limit)
        return measure_robustness(trials, scoring) if trials else None


async def compare_versions(
    registry: Registry, workspace: Workspace, params: Params, challenger: ModelVersion, champion: ModelVersion | None
) -> tuple[Decision, int]:
    """The challenger is the workspace's model. Also counts the problems that were left out as trained on."""
    validation, rules, guards = _Validation(workspace, params), params.registry, params.registry.guards
    for version in filter(None, (challenger, champion)):
        validation.leave_out(registry, version)
    guards_f1 = guards.min_f1 is not None or (champion is not None and guards.max_f1_drop is not None)
    held_out, unseen = await validation.gather(rules.judges_steps or not validation.sampled.samples or guards_f1)
    metric, why = choose_metric(replace(unseen, samples=validation.sampled.samples), rules)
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
        part = HeldOut(samples=[] if rules.judges_steps else mixed(unseen.samples), labelled=labelled)
        async with _version_scorer(registry, champion, params) as model:
            theirs = await validation.scores(part, model, scoring_of(champion), "the champion")

    def judged(rival: ModelScores | None) -> Decision:
        baseline = None
        if rival is None and rules.judges_steps and labelled:
            solutions, scoring = word_baseline(labelled, workspace.training_trees())
            baseline = ModelScores([], scoring, solutions)
        earlier = earlier_challenges(registry, challenger, champion if rival else None)
        return decide(ours, rival, challenger.tags[SELECTION_TAG], rules, baseline, earlier)

    decision = judged(theirs)
    # A champion from before the guard must not keep its place by ranking just as well as a model that passes it.
    if champion and theirs and guards.gaming and not decision.promoted and _may_replace(ours, theirs, champion, rules):
        async with _version_scorer(registry, champion, params) as model:
            figures = await validation.robustness(unseen, model, theirs.scoring)
        if figures and figures.exploits and (as_first := judged(None)).promoted:
            decision, why = as_first, f"The champion can be gamed, and is not measurably better. {why}"
    if decision.promoted and (guards.gaming or guards.max_fooled is not None):
        async with workspace_scorer(workspace, params) as model:
            figures = await validation.robustness(unseen, model, ours.scoring)
        if guards.gaming:
            decision = unless_gameable(decision, figures)
        if decision.promoted and guards.max_fooled is not None:
            decision = with_robustness(decision, figures, guards.max_fooled)
    return replace(decision, reason=f"{decision.reason} {why}".rstrip()), before - after


@asynccontextmanager
async def _version_scorer(registry: Registry, version: ModelVersion, params: Params) -> AsyncIterator[Batcher]:
    with registry.checkpoint(str(version.version)) as folder:
        async with folder_scorer(folder, params) as model:
            yield model


def _may_replace(ours: ModelScores, theirs: ModelScores, champion: ModelVersion, rules: RegistryParams) -> bool:
    """Whether only the challenger has the output `finished`, and the champion would not beat it in turn."""
    if theirs.scoring.has_finished or not ours.scoring.has_finished:
        return False
    plain = rules.model_copy(update={"margin": 0.0})
    return decide(theirs, ours, champion.tags[SELECTION_TAG], plain).figures.get("lead_low", 1) <= 0


def _worth_scoring(trees: Sequence[Tree], rules: RegistryParams) -> Sequence[Tree]:
    """Outcomes serve only their own metric, and a few step labels are too noisy for the guards."""
    if rules.metric == "outcome_auc":
        return trees
    labelled = [tree for tree in trees if tree.labels]
    has_enough = len({tree.problem.id for tree in labelled}) >= rules.min_problems
    return labelled if rules.judges_steps or rules.guards.labels or has_enough else []


async def typical_solutions(workspace: Workspace, params: Params) -> list[Solution]:
    """The longest of each of a few validation problems, as far as the model reads it, on which to time it."""
    trees = chain(read_trees(workspace.samples("validation")), read_trees(workspace.imported("validation")))
    paths = ((tree, [*(each.path for each in tree.rollouts), *(each.node for each in tree.labels)]) for tree in trees)
    found = ((tree.problem.question, max(own, key=len)) for tree, own in paths if any(own))
    async with workspace_scorer(workspace, params) as model:
        scored = await model.probabilities(solutions := list(islice(found, TIMED_SOLUTIONS)))
    read = zip(solutions, (len(each.positive) for each in scored), strict=True)
    return [(question, steps[:count]) for (question, steps), count in read if count]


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
    validation, names = _Validation(workspace, workspace.params()), []
    for model in models:
        if named := (choice := ModelChoice(workspace, model)).registered():
            with open_registry(workspace, named.name) as registry:
                validation.leave_out(registry, version := registry.own_version(registry.number(named)))
            names.append(f"models:/{named.name}/{version.version}")
        else:
            validation.trained |= trained_on(choice)
            names.append(model)
    if names[0] == names[1]:
        raise InputError(f"Both are {names[0]}. `prmflow models list` shows the other versions.")
    held_out, unseen = await validation.gather(with_mutants=True)
    if not unseen.ids:
        raise InputError("Validation has no problem that is new to both models. Add problems, and run again.")

    async def scores(name: str) -> ModelScores:
        async with ModelChoice(workspace, name).open_backend() as backend:
            return await validation.scores(unseen, Batcher(backend, batch_size=UNMERGED), backend.scoring, name)

    a, b = [await scores(name) for name in names]  # One model is in memory at a time.
    trees = read_trees_of(workspace.samples("validation"), {each.id for each in a.problems})
    left_out = len((validation.sampled.ids | held_out.labelled_ids) - unseen.ids)
    return SideBySide(names, left_out, differences(a, b), disagreements(trees, unseen.labelled, a, b))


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


def guard_labels(file: Path, params: Params) -> list[Tree]:
    """Read as the workspace's own data is, so that logs are cut into the steps that the model was trained on."""
    reading = params.prepare.for_other_files()
    kind, rows = detect_labels(read_file(file, reading), file, reading)
    splitter = get_domain(params).prompt(params.policy).splitter
    trees = [tree for tree, _ in read_records(kind, rows, Leftovers(), reading, splitter)]
    tell_tasks_apart(trees, [])
    return trees
