"""Earlier formats of the pipeline.

In format 1 the train stage wrote outputs/model, which the evaluate stage does now. The weights are renamed wherever DVC
has recorded them, so that nothing is trained again. Up to format 2, every file of figures was one of DVC's metrics.
"""

from typing import Any

from prmflow.config.document import write_document
from prmflow.core.files import copy_folder
from prmflow.workspace.dvc.lock_file import HEADLINE, STAGES, all_stages, read_lock_file
from prmflow.workspace.folder import Workspace

MODEL, WEIGHTS = "outputs/model", "outputs/weights"


def migrate_pipeline(stages: dict[str, Any]) -> bool:
    """Changes the stages of a dvc.yaml, and says whether they needed it."""
    if not {"train", "evaluate"} <= stages.keys() or MODEL not in (outs := stages["train"].get("outs", [])):
        return False
    outs[outs.index(MODEL)] = WEIGHTS
    if MODEL in (deps := stages["evaluate"]["deps"]):
        deps[deps.index(MODEL)] = WEIGHTS
    stages["evaluate"]["outs"].append(MODEL)
    return True


def add_headline(stages: dict[str, Any], headline: Any) -> bool:
    """As `migrate_pipeline`. dvc.lock does not tell metrics from other outputs, so no stage becomes stale."""
    if HEADLINE in stages:
        return False
    for name in stages.keys() & {each.partition("@")[0] for each in STAGES}:
        stage = stages[name].get("do", stages[name])
        stage.setdefault("outs", []).extend(stage.pop("metrics", []))
    stages[HEADLINE] = headline
    return True


def migrate_locked(stages: dict[str, Any]) -> bool:
    """As `migrate_pipeline`, for the stages of a dvc.lock."""
    if not (model := next((out for out in stages.get("train", {}).get("outs", []) if out["path"] == MODEL), None)):
        return False
    if "evaluate" in stages:
        # Until that stage has run again, a checkout brings back the model as it was.
        stages["evaluate"]["outs"].append(dict(model))
        for dep in stages["evaluate"]["deps"]:
            dep["path"] = WEIGHTS if dep["path"] == MODEL else dep["path"]
    model["path"] = WEIGHTS
    return True


def migrate_results(workspace: Workspace) -> None:
    if MODEL in (text := read_lock_file(workspace)) and migrate_locked(stages := all_stages(text)):
        if workspace.model.exists():
            copy_folder(workspace.model, workspace.weights)
        write_document(workspace.lock_file, {"schema": "2.0", "stages": stages})
