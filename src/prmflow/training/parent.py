"""A warm start's parent: a model of prmflow's as the backbone, and what it and its ancestors have learnt from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Self

from prmflow.config.hub import ModelSource, backbone_source, fingerprint, pinned_version
from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record, digest, read_json, write_json
from prmflow.core.labels import training_trees
from prmflow.core.progress import beat
from prmflow.core.tree import REVIEW, Tree
from prmflow.data.near_duplicates import Fingerprints
from prmflow.model.scores import SCORING_FILE, ScoringConfig
from prmflow.training.objective import get_objective

ANCESTRY, REPORT = "ancestry.json", "training.json"
"""The records that lie beside a fetched version's weights. The last has the metrics and the curve of its training."""
UNKNOWN = ""
"""Stands for the labels of a version that recorded only its questions."""
TARGETS = (
    *("view", "loss", "neutral", "pair_gap", "pair_target"),
    *("stop_at_first_error", "min_visits", "source_weights", "max_length"),
)
"""The settings that turn labels into targets. Under other values, the same labels teach something else."""
BACKBONE_NAMES = {"backbone", "revision", "parent"}


@dataclass(frozen=True)
class Ancestry:
    labels: dict[str, str]
    """For each problem's id, a hash of the labels that it had when it was last trained on."""
    calibrated: list[str]
    """The ids of the problems that a threshold or an aggregation was chosen on."""
    train: Record
    """The model's own `train` section. A frozen model's names the whole backbone that it was cut from."""
    pins: dict[str, str]
    """That backbone's entry in models.lock."""

    def changed_settings(self, params: TrainParams) -> set[str]:
        return {name for name, value in self.params if value != getattr(params, name)} - BACKBONE_NAMES

    def save(self, folder: Path) -> None:
        write_json(folder / ANCESTRY, asdict(self))

    @classmethod
    def load(cls, file: Path) -> Self:
        return cls(**read_json(file))

    @property
    def params(self) -> TrainParams:
        return TrainParams.model_validate(self.train, extra="ignore")


def label_hashes(trees: Iterable[Tree]) -> dict[str, str]:
    """By problem. One may have several trees, as when it has both sampled and imported labels."""
    hashes = defaultdict(list)
    for tree in trees:
        beat()
        if tree.labels:
            record = Tree(tree.problem, labels=tree.labels).to_record()
            hashes[tree.problem.id].append(digest(record["nodes"], record["labels"]))
    return {problem: digest(sorted(own)) for problem, own in hashes.items()}


@dataclass(frozen=True)
class Parent:
    name: str
    """For messages."""
    source: ModelSource
    scoring: ScoringConfig
    classes: int
    """The size of a fine-tuned head, without `finished` or a spare."""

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

    def head_obstacle(self, params: TrainParams) -> str | None:
        """Why fine-tuning under `params` cannot go on with this head. None if it can."""
        if self.is_frozen:
            return "it was fitted on a frozen backbone's features, and train.mode is fine_tune"
        if self.classes != (classes := get_objective(params).classes):
            return f"its size is {self.classes}, and train.loss {params.loss} needs a head of size {classes}"
        return None

    def new_problems(self, params: TrainParams, trees: Sequence[Path], scoring: ScoringConfig) -> set[str] | None:
        """The ids of the problems that it has not learnt as they are now. None if that may be any of them."""
        ancestry, reading = self.ancestry, attrgetter("splitter", "keeps_indentation", "by_sentence")
        if not ancestry or self.head_obstacle(params) or reading(self.scoring) != reading(scoring):
            return None
        if ancestry.changed_settings(params).intersection(TARGETS):
            return None
        hashes, known = label_hashes(training_trees(trees)), ancestry.labels
        changed = {problem for problem, own in hashes.items() if known.get(problem) != own}
        # Where the labels were not recorded, only a review is known to be new.
        if unrecorded := {problem for problem in changed if known.get(problem) == UNKNOWN}:
            reviewed = (tree for tree in training_trees(trees) if any(each.source == REVIEW for each in tree.labels))
            unrecorded -= {tree.problem.id for tree in reviewed}
        return changed - unrecorded

    def origin(self, params: TrainParams) -> TrainParams | None:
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


def parent_of(params: TrainParams) -> Parent | None:
    """None if the backbone is no model of prmflow's."""
    source = backbone_source(params)
    if not is_classifier(config := source.config()) or not (file := source.file(SCORING_FILE)):
        return None
    name = str(pinned_version(params) or params.backbone)
    # transformers leaves its default of two labels out of a config.
    scoring, outputs = ScoringConfig.load(file.parent), len(config.get("id2label", range(2)))
    return Parent(name, source, scoring, outputs - scoring.has_finished - scoring.has_spare)


def continued_parent(params: TrainParams) -> Parent | None:
    """The parent, if fine-tuning goes on with its head."""
    parent = parent_of(params)
    return parent if parent and not parent.head_obstacle(params) else None


def base_of(params: TrainParams) -> TrainParams:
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
