"""What is stored beside a version, so that it can be checked, compared and rebuilt without its workspace."""

import asyncio
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from prmflow.config.params import Params
from prmflow.core.files import Record, write_json
from prmflow.core.problem import Problem, write_problems
from prmflow.core.tree import read_trees, read_trees_of
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.samples import read_samples
from prmflow.evaluation.solutions import labelled_solutions, up_to_first_error
from prmflow.pipeline.dvc.plugin_code import local_sources, plugin_paths
from prmflow.pipeline.dvc.remote import default_remote, public_part
from prmflow.pipeline.scorer import own_scorer
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.connection import Registry
from prmflow.reward.scores import ScoringConfig

TRAINED_ON, CALIBRATION, PROBE, REMOTE = "trained_on.jsonl", "tuning.json", "probe.json", "remote.json"
DATA, PLUGINS = "data", "plugins"
PROBE_SOLUTIONS = 8


def store_records(registry: Registry, workspace: Workspace, params: Params, run_id: str) -> None:
    trees, calibration = workspace.training_trees(), Calibration.load(workspace.calibration)
    probes = list(islice(_sampled_probes(workspace, calibration.scoring), PROBE_SOLUTIONS))
    probes = probes or asyncio.run(_labelled_probes(workspace, params, calibration.scoring))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_problems(folder / TRAINED_ON, (Problem(tree.problem.question, "") for tree in trees))
        calibration.save(folder / CALIBRATION)
        write_json(folder / PROBE, {"solutions": probes})
        write_json(folder / REMOTE, public_part(default_remote(workspace)))
        registry.client.log_artifacts(run_id, scratch)
    registry.client.log_artifacts(run_id, str(workspace.sources), DATA)
    for _, path in plugin_paths(params):
        for file in local_sources(workspace.root, path):
            place = PLUGINS / file.parent.relative_to(workspace.root)
            registry.client.log_artifact(run_id, str(file), place.as_posix())


def _sampled_probes(workspace: Workspace, scoring: ScoringConfig) -> Iterator[Record]:
    """One solution for each validation problem, with the step scores that the evaluate stage gave it."""
    scored = {each.id: each for each in read_samples(workspace.scores("validation"))}
    for tree in read_trees_of(workspace.samples("validation"), scored):
        for rollout, sample in zip(tree.rollouts, scored[tree.problem.id].samples, strict=False):
            # A step past the model's context has a score of exactly 0, and the model as served would refuse it.
            if sample.scores and sample.scores[-1]:
                yield {"problem": tree.problem.question, "steps": rollout.path, "scores": sample.step_scores(scoring)}
                break


async def _labelled_probes(workspace: Workspace, params: Params, scoring: ScoringConfig) -> list[Record]:
    """Where nothing was sampled: solutions from validation's step labels."""
    labelled = labelled_solutions(read_trees(workspace.imported("validation")))
    solutions = [up_to_first_error(each) for each in labelled[:PROBE_SOLUTIONS]]
    async with own_scorer(workspace, params) as model:
        scored = await model.probabilities(solutions)
    return [
        {"problem": question, "steps": steps, "scores": scoring.step_scores(probabilities)}
        for (question, steps), probabilities in zip(solutions, scored, strict=True)
        if len(probabilities.positive) == len(steps)
    ]
