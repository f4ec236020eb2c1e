"""Challenger and champion on the same evidence, of which neither has seen any."""

import json
from collections.abc import Sequence
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.params import Params
from prmflow.data.labels.formats import read_labels, require_format
from prmflow.data.sources import read_file
from prmflow.data.twins import without_twins
from prmflow.domains import get_domain
from prmflow.evaluation.first_errors import score_cases
from prmflow.evaluation.gate import Contender
from prmflow.evaluation.samples import read_samples, score_trees
from prmflow.evaluation.tuning import Tuning, tuning_ids
from prmflow.problem import Problem, read_problems
from prmflow.registry.connection import Registry
from prmflow.registry.records import TRAINED_ON, TUNING
from prmflow.registry.registration import CARD_TAG
from prmflow.reward.card import Card
from prmflow.reward.protocol import BatchScorer
from prmflow.tree import Tree, read_trees
from prmflow.workspace.layout import Workspace


def contenders(
    registry: Registry, workspace: Workspace, params: Params, challenger: ModelVersion, champion: ModelVersion | None
) -> tuple[Contender, Contender | None, int]:
    """The challenger is the workspace's model. Also counts the validation problems left out for being trained on."""
    trained: list[Problem] = []
    tuned = set(Tuning.load(workspace.tuning).problem_ids)
    for version in filter(None, (challenger, champion)):
        with registry.record(version, TRAINED_ON) as problems, registry.record(version, TUNING) as tuning:
            trained += read_problems(problems)
            tuned.update(Tuning.load(tuning).problem_ids)

    def unseen(trees: Sequence[Tree]) -> list[Tree]:
        """A near-duplicate counts as seen: it may have come into validation after a model was trained on its twin."""
        fresh = without_twins([tree.problem for tree in trees], trained, params.prepare.near_duplicate)
        ids = {problem.id for problem in fresh}
        return [tree for tree in trees if tree.problem.id in ids]

    untuned = [tree for tree in read_trees(workspace.samples("validation")) if tree.problem.id not in tuned]
    trees, labelled = unseen(untuned), unseen(_labelled(workspace, params))
    if not params.registry.guards.labels and len({tree.problem.id for tree in labelled}) < params.registry.min_problems:
        labelled = []
    ids = {tree.problem.id for tree in trees}
    samples = [each for each in read_samples(workspace.scores("validation")) if each.id in ids]
    cases = score_cases(labelled, _load(workspace.model, params), "find errors with the challenger") if labelled else []
    # Each is judged as registered: a version keeps the card that it was given then.
    ours, theirs = Contender(samples, _card(challenger), cases), None
    if champion:
        # The champion's recorded figures may be from other data, so it scores these very samples.
        mixed = ours.results("ranking")
        trees_to_score = [tree for tree in trees if tree.problem.id in mixed]
        with registry.checkpoint(str(champion.version)) as folder:
            model = _load(folder, params)
            samples = list(score_trees(trees_to_score, get_domain(params), model, "score the champion"))
            theirs = Contender(samples, _card(champion), score_cases(labelled, model, "find errors with the champion"))
    return ours, theirs, len(untuned) - len(trees)


def guard_labels(file: Path) -> list[Tree]:
    kind = require_format(next(read_file(file), None), file)
    return list(read_labels(read_file(file), kind, []))


def _labelled(workspace: Workspace, params: Params) -> list[Tree]:
    if file := params.registry.guards.labels:
        return guard_labels(workspace.root / file)
    trees = list(read_trees(workspace.imported("validation")))
    tuned = tuning_ids([tree.problem for tree in trees], params.evaluate.tuning_share)
    return [tree for tree in trees if tree.problem.id not in tuned]


def _card(version: ModelVersion) -> Card:
    return Card(**json.loads(version.tags[CARD_TAG]))


def _load(folder: Path, params: Params) -> BatchScorer:
    from prmflow.reward.loading import load_folder

    return load_folder(folder, fast=params.evaluate.bf16)
