"""Training from a parent: what is kept of it, what is new to it, and what the user is told of both."""

from pathlib import Path

from prmflow.config.hub import backbone_source, pinned_backbone
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.files import Record, copy_folder, read_json
from prmflow.core.labels import training_trees
from prmflow.core.progress import note
from prmflow.data.near_duplicates import FINGERPRINT_FILES
from prmflow.model.scores import ScoringConfig
from prmflow.training.launch import train_model
from prmflow.training.parent import ANCESTRY, REPORT, UNKNOWN, Parent, base_of, is_classifier, parent_of


def train_from_backbone(
    params: TrainParams,
    trees: list[Path],
    folder: Path,
    scoring: ScoringConfig,
    runtime: RuntimeParams,
    state: Path,
    features: Path | None = None,
    code: str = "",
    watched: Path | None = None,
) -> Record:
    """As `train_model`, for any backbone: a language model, or a model that prmflow has trained."""
    if parent := parent_of(own := pinned_backbone(params)):
        if (report := parent.record(REPORT)) and _has_nothing_to_learn(parent, params, trees, scoring):
            note(f"train: no label and no setting is new to {parent.name}, so its weights are kept as they are")
            copy_folder(report.parent, folder, without=(ANCESTRY, *FINGERPRINT_FILES))
            return read_json(report)
        params = _started_from(parent, params)
    elif is_classifier(backbone_source(own).config()):
        note(f"warning: {params.backbone} has no prmflow.json to say how its head is read, so a new head replaces it.")
    return train_model(params, trees, folder, scoring, runtime, state, features, code, watched)


def warnings_about(parent: Parent, params: TrainParams) -> list[str]:
    """What a user should know before a run from this parent."""
    found = []
    if parent.trained_on is None:
        found.append(
            f"{parent.name} has no record of what it was trained on. All labels count as new to it, and the gate and "
            "the held-out figures may include problems that it has seen. A version such as models:/NAME@champion has "
            "that record, and so has a folder that `prmflow models export` writes."
        )
    elif not parent.ancestry:
        found.append(f"{parent.name} is a copy, which has no record of its labels. All labels count as new to it.")
    if obstacle := parent.head_obstacle(params):
        found.append(f"The head of {parent.name} cannot be kept: {obstacle}. A new head is trained on all labels.")
    if parent.is_frozen and not parent.origin(params):
        found.append(
            f"{parent.name} ends at its head's layer, and the backbone that it was cut from is unknown or gone. Its "
            "own layers are all used, and the features that were stored for that backbone are not."
        )
    return found


def _started_from(parent: Parent, params: TrainParams) -> TrainParams:
    for warning in warnings_about(parent, params):
        note(f"warning: {warning}")
    if parent.ancestry and UNKNOWN in parent.ancestry.labels.values():
        note(f"train: {parent.name} did not record all its labels, so of the changed ones only reviews count as new")
    if params.mode == "frozen":
        return params
    if parent.is_frozen and parent.origin(params):
        params = base_of(params)
        note(f"train: starting from {params.backbone}, which {parent.name} was cut from")
    if params.tune_epochs and parent_of(pinned_backbone(params)):
        note(f"warning: train.tune_epochs is passed over, since SFT needs a language model and {parent.name} is none.")
        return params.model_copy(update={"tune_epochs": 0})
    return params


def _has_nothing_to_learn(parent: Parent, params: TrainParams, trees: list[Path], scoring: ScoringConfig) -> bool:
    ancestry = parent.ancestry
    if not ancestry or ancestry.changed_settings(params) or not parent.reads_steps_as(scoring):
        return False
    return not ancestry.new_problems(training_trees(trees))
