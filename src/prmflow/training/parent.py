"""The parent: a backbone that is itself a model of prmflow's, and whose head is kept where it can be."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from prmflow.config.training import Train
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.data.fingerprints import Fingerprints
from prmflow.inference.pins import fingerprint
from prmflow.inference.source import ModelSource, backbone_source, pinned_version
from prmflow.reward.scores import SCORING_FILE, ScoringConfig
from prmflow.training.ancestry import ANCESTRY, Ancestry
from prmflow.training.objective import get_objective


@dataclass(frozen=True)
class Parent:
    name: str
    """For messages."""
    source: ModelSource
    scoring: ScoringConfig
    classes: int

    @cached_property
    def ancestry(self) -> Ancestry | None:
        """None for a copy, which has no record of its labels."""
        file = self.record(ANCESTRY)
        return Ancestry.load(file) if file else None

    @cached_property
    def trained_on(self) -> Fingerprints | None:
        """With the problems of its ancestors."""
        return Fingerprints.find(self.source.file)

    def record(self, name: str) -> Path | None:
        return self.source.file(name) if self.source.folder else None

    @property
    def is_frozen(self) -> bool:
        return self.scoring.readout is not None

    def reads_steps_as(self, scoring: ScoringConfig) -> bool:
        layout = attrgetter("splitter", "keeps_indentation", "by_sentence")
        return layout(self.scoring) == layout(scoring)

    def head_obstacle(self, params: Train) -> str | None:
        """Why training under `params` cannot go on with this head. None if it can."""
        if self.is_frozen and params.mode == "fine_tune":
            return "it was fitted on a frozen backbone's pooled features, and train.mode is fine_tune"
        if not self.is_frozen and params.mode == "frozen":
            return "it was fine-tuned, and train.mode is frozen"
        if self.classes != (classes := get_objective(params).classes):
            return f"its size is {self.classes}, and train.loss {params.loss} needs a head of size {classes}"
        return None

    def origin(self, params: Train) -> Train | None:
        """`params` with the whole backbone that this frozen model was cut from, if that is known and still there."""
        if not (self.is_frozen and self.ancestry):
            return None
        own, pins = self.ancestry.params, self.ancestry.pins
        names = {"backbone": own.backbone, "revision": pins.get("commit", own.revision), "parent": own.parent}
        with suppress(InputError):
            source = backbone_source(origin := params.model_copy(update=names))
            if "commit" in pins:
                source.check()
                return origin
            if source.folder and fingerprint(source.folder) == pins.get("files"):
                return origin
        return None


def parent_of(params: Train) -> Parent | None:
    """None if the backbone is no model of prmflow's."""
    source = backbone_source(params)
    if not is_classifier(config := source.config()) or not (file := source.file(SCORING_FILE)):
        return None
    name = str(pinned_version(params) or params.backbone)
    # transformers leaves its default of two labels out of a config.
    scoring, outputs = ScoringConfig.load(file.parent), len(config.get("id2label", range(2)))
    return Parent(name, source, scoring, outputs - len(scoring.next_tokens) - scoring.has_finished - scoring.has_spare)


def base_of(params: Train) -> Train:
    """`params` with the backbone that training runs. That is not the parent, if the parent is a frozen model.

    A frozen model ends at its head's layer. Its origin has the same weights, and the stored features are under the
    origin's name. Without the origin the model is used whole, so that no generation is cut shorter than the last.
    """
    parent = parent_of(params)
    if not (parent and parent.is_frozen):
        return params
    if origin := parent.origin(params):
        return base_of(origin)
    return params.model_copy(update={"frozen": params.frozen.model_copy(update={"depths": [1.0]})})


def is_classifier(config: Record) -> bool:
    return any(name.endswith("ForTokenClassification") for name in config.get("architectures") or [])
