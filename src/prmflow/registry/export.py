"""Copying a model out of the registry, with its card."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download

from prmflow.core.errors import InputError
from prmflow.core.files import atomic_write
from prmflow.evaluation.calibration import Calibration
from prmflow.inference.source import ModelSource
from prmflow.pipeline.dvc.repro import stale_stages
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.card import Provenance, model_card
from prmflow.registry.choice import ModelChoice
from prmflow.registry.connection import open_registry
from prmflow.registry.lineage import WEIGHTS_TAG, recorded_params, weights_hash
from prmflow.registry.registration import SELECTION_TAG
from prmflow.reward.scores import SCORING_FILE, ScoringConfig

CARD = "README.md"


def export(choice: ModelChoice, target: Path) -> str:
    """Returns the model's title."""
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder. Remove it, or name another.")
    with _found(choice) as (checkpoint, scoring, origin):
        if (target := target.resolve()).is_relative_to(checkpoint.resolve()) or target == Path.cwd():
            raise InputError(f"{target} is the current folder, or inside the model's own. Name a new folder elsewhere.")
        with atomic_write(target) as draft:
            # Without their modes, since a cache's files are read-only.
            shutil.copytree(checkpoint, draft, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns(".*"))
            scoring.save(draft)
            if origin.metrics or not (draft / CARD).exists():
                (draft / CARD).write_text(model_card(scoring, origin), encoding="utf-8")
    return origin.title


@contextmanager
def _found(choice: ModelChoice) -> Iterator[tuple[Path, ScoringConfig, Provenance]]:
    if choice.is_url:
        raise InputError("A server does not give out its weights. Give --model a registered version or a folder.")
    if (named := choice.registered()) is None:
        yield _unregistered(ModelSource(str(choice.model), "main", "--model"))
        return
    with open_registry(choice.workspace, named.name) as registry:
        version = registry.own_version(number := named.version or registry.resolve(named.alias))
        with registry.checkpoint(number) as folder, registry.record(version, "metrics") as metrics:
            if weights_hash(folder) != version.tags[WEIGHTS_TAG]:
                raise InputError(
                    f"The weights of version {number} are damaged. `prmflow reproduce {number}` rebuilds them."
                )
            params, selection = json.loads(version.tags["prmflow.params"]), version.tags[SELECTION_TAG]
            origin = Provenance(f"{named.name} version {number}", params, metrics, selection)
            yield folder, ScoringConfig.load(folder), origin


def _unregistered(source: ModelSource) -> tuple[Path, ScoringConfig, Provenance]:
    source.check()
    if source.file(SCORING_FILE) is None:
        raise InputError(
            f"prmflow did not train {source.name}, so it has no calibration to export. Give another model."
        )
    with source.loading():
        folder = (source.folder or Path(snapshot_download(source.name))).resolve()
    workspace = Workspace(folder.parent.parent)
    if folder != workspace.model or not workspace.params_file.exists():
        return folder, ScoringConfig.load(folder), Provenance(Path(source.name).name or folder.name)
    # The train stage wrote this folder before the threshold was chosen.
    if stale_stages(workspace, "evaluate"):
        raise InputError(
            f"{source.name} has not been calibrated since it changed. Run `prmflow run`, and export again."
        )
    calibration, params = Calibration.load(workspace.calibration), workspace.params()
    origin = Provenance(
        params.registry.name, recorded_params(params), workspace.root / "metrics", calibration.selection
    )
    return folder, calibration.scoring, origin
