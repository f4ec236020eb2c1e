"""Challenger and champion on the same evidence, of which neither has seen any."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.params import Params
from prmflow.config.registry import Registry as RegistryParams
from prmflow.core.problem import Problem, read_problems
from prmflow.core.tree import Tree, read_trees, read_trees_of
from prmflow.data.labels.formats import format_of, read_labels, require_format
from prmflow.data.near_duplicates import without_near_duplicates
from prmflow.data.sources import read_file
from prmflow.domains.loading import get_domain
from prmflow.evaluation.baseline import word_baseline
from prmflow.evaluation.calibration import Calibration, tuning_ids
from prmflow.evaluation.cases import score_cases
from prmflow.evaluation.gate import Contender
from prmflow.evaluation.samples import read_samples
from prmflow.evaluation.scoring import score_trees
from prmflow.pipeline.mutants import mutated_trees
from prmflow.pipeline.scorer import folder_scorer, own_scorer
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import Registry
from prmflow.registry.records import TRAINED_ON, TUNING
from prmflow.registry.registration import scoring_of


@dataclass(frozen=True)
class Contest:
    challenger: Contender
    champion: Contender | None
    baseline: Contender | None
    """What a first model must beat, where step labels decide."""
    rules: RegistryParams
    left_out: int
    """The validation problems that a model was trained on."""


async def contest(
    registry: Registry, workspace: Workspace, params: Params, challenger: ModelVersion, champion: ModelVersion | None
) -> Contest:
    """The challenger is the workspace's model."""
    trained: list[Problem] = []
    tuned = set(Calibration.load(workspace.calibration).problem_ids)
    for version in filter(None, (challenger, champion)):
        with registry.record(version, TRAINED_ON) as problems, registry.record(version, TUNING) as tuning:
            trained += read_problems(problems)
            tuned.update(Calibration.load(tuning).problem_ids)

    def unseen(problems: list[Problem]) -> set[str]:
        """A near-duplicate counts as seen: it may have come into validation after a model was trained on its twin."""
        return {problem.id for problem in without_near_duplicates(problems, trained, params.prepare.near_duplicate)}

    validation = read_problems(workspace.problems("validation"))
    sampled = read_samples(workspace.scores("validation"), validation)
    # With no samples, step labels are all the evidence that there is.
    rules = params.registry if sampled or params.registry.judges_steps else _by_f1(params.registry)
    untuned, guards = {each.id for each in sampled} - tuned, rules.guards
    ids = unseen([problem for problem in validation if problem.id in untuned])
    needs_labels = rules.judges_steps or guards.min_f1 is not None or (champion and guards.max_f1_drop is not None)
    held_out = await untuned_labels(workspace, params, tuned, with_mutants=bool(needs_labels))
    labelled_ids = unseen([tree.problem for tree in held_out])
    labelled = [tree for tree in held_out if tree.problem.id in labelled_ids]
    left_out = _count(held_out) - _count(labelled) if rules.judges_steps else len(untuned) - len(ids)
    if not (rules.judges_steps or guards.labels) and _count(labelled) < rules.min_problems:
        labelled = []

    samples, cases = [each for each in sampled if each.id in ids], []
    if labelled:
        async with own_scorer(workspace, params) as model:
            cases = await score_cases(labelled, model, "find errors with the challenger")
    # Each is judged as registered: a version keeps the card that it was given then.
    ours, theirs, baseline = Contender(samples, scoring_of(challenger), cases), None, None
    if champion:
        # The champion's recorded figures may be from other data, so it scores these very samples.
        mixed = {} if rules.judges_steps else ours.results("ranking")
        trees = read_trees_of(workspace.samples("validation"), mixed)
        with registry.checkpoint(str(champion.version)) as folder:
            async with folder_scorer(folder, params) as model:
                scored = await score_trees(trees, len(mixed), get_domain(params), model, "score the champion")
                cases = await score_cases(labelled, model, "find errors with the champion")
        theirs = Contender([own for _, own in scored], scoring_of(champion), cases)
    elif rules.judges_steps and labelled:
        by_words = word_baseline(labelled, workspace.training_trees())
        baseline = Contender([], by_words.scoring, by_words.cases)
    return Contest(ours, theirs, baseline, rules, left_out)


def guard_labels(file: Path) -> list[Tree]:
    kind, rows = format_of(read_file(file))
    return list(read_labels(rows, kind or require_format(next(rows, None), file), []))


async def untuned_labels(workspace: Workspace, params: Params, tuned: set[str], with_mutants: bool) -> list[Tree]:
    """The step labels of the problems that no threshold was tuned on. `tuned` has only those with samples."""
    trees, file = list(read_trees(workspace.imported("validation"))), params.registry.guards.labels
    if with_mutants and not file:
        trees += await mutated_trees(workspace, params, get_domain(params), "validation")
    problems = [tree.problem for tree in trees]
    tuned = tuned | tuning_ids(problems, params.evaluate.tuning_share)
    if not file:
        return [tree for tree in trees if tree.problem.id not in tuned]
    used = [each for each in (*problems, *read_problems(workspace.problems("validation"))) if each.id in tuned]
    trees = guard_labels(workspace.root / file)
    untuned = without_near_duplicates([tree.problem for tree in trees], used, params.prepare.near_duplicate)
    ids = {problem.id for problem in untuned} - tuned
    return [tree for tree in trees if tree.problem.id in ids]


def _by_f1(rules: RegistryParams) -> RegistryParams:
    return rules.model_copy(update={"metric": "f1"})


def _count(trees: Sequence[Tree]) -> int:
    return len({tree.problem.id for tree in trees})
