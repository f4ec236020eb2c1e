"""Registering the trained model once, with the records that let it be checked, compared and rebuilt anywhere."""

import asyncio
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.files import Record, write_json, write_text
from prmflow.core.progress import note
from prmflow.evaluation.calibration import Calibration
from prmflow.pipeline.dvc.plugin_code import local_sources, plugin_paths
from prmflow.pipeline.scorer import workspace_scorer
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.ancestry import write_records
from prmflow.registry.backbones import SharedFiles
from prmflow.registry.connection import FREED_TAG, Registry, open_registry
from prmflow.registry.data_files import COPY, write_data_records
from prmflow.registry.history import History
from prmflow.registry.lineage import BACKBONE_TAG, RECORDS_FORMAT, RECORDS_TAG, WEIGHTS_TAG, lineage_tags, weights_hash
from prmflow.registry.logged_model import log_model
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import ScoringConfig

SCORING_TAG, SELECTION_TAG = "prmflow.card", "prmflow.picker"

DESCRIPTION = """\
A process reward model, trained by prmflow: it scores each step of a solution.

`@champion` is the version to use, and `@challenger` the latest. Each version's description has its results, and why it
was or was not promoted. Load one with `prmflow.RewardModel.load("models:/{name}@champion")`, or as a pyfunc.
"""
PROBE, PLUGINS = "probe.json", "plugins"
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


def scoring_of(version: ModelVersion) -> ScoringConfig:
    return ScoringConfig.from_record(json.loads(version.tags[SCORING_TAG]))


def versions_of(registry: Registry, weights: str, scoring: ScoringConfig) -> list[ModelVersion]:
    """A model is its weights and how they are read: with another threshold, it gives other answers."""
    return [
        each
        for each in registry.versions()
        if each.tags.get(WEIGHTS_TAG) == weights and scoring.matches(scoring_of(each))
    ]


def other_registry(registry: Registry, workspace: Workspace) -> str | None:
    """Says so if the last run used another registry, as when a shell or a service lacks MLFLOW_TRACKING_URI."""
    file = workspace.last_registry
    if not file.exists() or (last := file.read_text(encoding="utf-8")) == registry.address:
        return None
    then, now = (address or "the workspace's own registry" for address in (last, registry.address))
    return f"The last run registered in {then}, and MLFLOW_TRACKING_URI now leads to {now}."


def check_registry(workspace: Workspace, name: str, if_reached: Callable[[Registry], None] = lambda _: None) -> None:
    """Before the stages. An outage may be over by the time that they are, and their results keep until it is."""
    try:
        with open_registry(workspace, name) as registry:
            registry.experiment()
            History.read(registry)
            if change := other_registry(registry, workspace):
                note(f"warning: {change}")
            if_reached(registry)
    except InputError:
        raise
    except RunError as error:
        note(f"warning: the stages run, but their model cannot be registered while this lasts. {error}")


def register(registry: Registry, workspace: Workspace, params: Params, run_id: str) -> tuple[str, bool]:
    """Returns the version that holds this model, and whether it is new."""
    write_text(workspace.last_registry, registry.address)
    weights, calibration = weights_hash(workspace.model), Calibration.load(workspace.calibration)
    for known in versions_of(registry, weights, calibration.scoring):
        if FREED_TAG not in known.tags:
            if shared := registry.shared_files(known):
                shared.upload(workspace.model)  # Any that were lost.
            return str(known.version), False

    _store_records(registry, workspace, params, run_id)
    # Unity Catalog serves a version from a copy of its own, where the tracking server is out of reach.
    shared = None if registry.is_unity_catalog else SharedFiles.of(workspace.model, registry.experiment())
    if shared:
        shared.upload(workspace.model)
    logged = log_model(registry, workspace, run_id, shared)
    tags = {
        WEIGHTS_TAG: weights,
        RECORDS_TAG: RECORDS_FORMAT,
        SCORING_TAG: json.dumps(calibration.scoring.to_record()),
        SELECTION_TAG: calibration.selection,
    }
    # The tags go into the creating call, so that no crash can leave a version that the search above would miss.
    tags |= lineage_tags(workspace, params) | ({BACKBONE_TAG: shared.model_id} if shared else {})
    History.start(registry)
    if (model := registry.model()) and not model.description:
        registry.client.update_registered_model(registry.name, DESCRIPTION.format(name=registry.name))
    write_text(workspace.registered / logged.model_id, "")
    created = registry.client.create_model_version(
        registry.name,
        logged.model_uri,
        run_id,
        tags=registry.tags.for_new_version(run_id, tags),
        model_id=logged.model_id,
    )
    if shared:
        shared.upload(workspace.model)  # Until now no version needed them, so a `gc` elsewhere may have freed some.
    return str(created.version), True


def _store_records(registry: Registry, workspace: Workspace, params: Params, run_id: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_records(folder, workspace, params)
        write_data_records(folder, workspace)
        write_json(folder / PROBE, {"solutions": asyncio.run(_scored_probes(workspace, params))})
        registry.client.log_artifacts(run_id, scratch)
    if params.registry.copy_data:
        registry.client.log_artifacts(run_id, str(workspace.sources), COPY)
    for _, path in plugin_paths(params):
        for file in local_sources(workspace.root, path):
            place = PLUGINS / file.parent.relative_to(workspace.root)
            registry.client.log_artifact(run_id, str(file), place.as_posix())


async def _scored_probes(workspace: Workspace, params: Params) -> list[Record]:
    scoring = ScoringConfig.load(workspace.model)
    async with workspace_scorer(workspace, params) as model:
        scored = await model.probabilities(PROBES)
    return [
        {"problem": question, "steps": steps, "scores": scoring.step_scores(probabilities)}
        for (question, steps), probabilities in zip(PROBES, scored, strict=True)
        if len(probabilities.positive) == len(steps)
    ]
