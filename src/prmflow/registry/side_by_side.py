"""Any two models on the workspace's validation data. Test is left alone, since people choose by what they see here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import chain

from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.tree import read_trees_of
from prmflow.data.fingerprints import Fingerprints
from prmflow.domains.loading import get_domain
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.differences import Difference, Disagreement, differences, on_labels, on_samples
from prmflow.evaluation.gate import ModelScores
from prmflow.evaluation.held_out import HeldOut
from prmflow.evaluation.scoring import score_solutions, score_trees
from prmflow.pipeline.evaluation import stored_scores
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.ancestry import trained_on
from prmflow.registry.choice import ModelChoice
from prmflow.registry.comparison import problems_used, uncalibrated_labels
from prmflow.registry.connection import open_registry
from prmflow.reward.batcher import UNMERGED, Batcher

DISAGREEMENTS = 5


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
            version = registry.own_version(named.version or registry.resolve(named.alias))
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
