"""A warm start's parent: its head, what it and its ancestors have learnt from, and how much of that is replayed."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Self, TypeVar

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
NO_SETTINGS = {"backbone", "revision", "parent"}

T = TypeVar("T")

REPLAY = 2
"""Old problems for each new one, in each epoch."""
RATE_FACTOR = 0.3
"""The parent's rates had decayed to zero. At their full height, a short run undoes more than it adds."""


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

    def save(self, folder: Path) -> None:
        write_json(folder / ANCESTRY, asdict(self))

    @classmethod
    def load(cls, file: Path) -> Self:
        return cls(**read_json(file))

    @property
    def params(self) -> TrainParams:
        return TrainParams.model_validate(self.train, extra="ignore")

    def changed_settings(self, params: TrainParams) -> list[str]:
        return [name for name, value in self.params if name not in NO_SETTINGS and value != getattr(params, name)]

    def new_problems(self, trees: Iterable[Tree]) -> set[str]:
        """The ids of the problems that are new or have other labels than they had."""
        reviewed = set[str]()

        def noted(tree: Tree) -> Tree:
            if any(label.source == REVIEW for label in tree.labels):
                reviewed.add(tree.problem.id)
            return tree

        hashes, new = label_hashes(map(noted, trees)), set()
        for problem, own in hashes.items():
            known = self.labels.get(problem)
            if known != own and (known != UNKNOWN or problem in reviewed):
                new.add(problem)
        return new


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

    def head_obstacle(self, params: TrainParams) -> str | None:
        """Why fine-tuning under `params` cannot go on with this head. None if it can."""
        if self.is_frozen:
            return "it was fitted on a frozen backbone's features, and train.mode is fine_tune"
        if self.classes != (classes := get_objective(params).classes):
            return f"its size is {self.classes}, and train.loss {params.loss} needs a head of size {classes}"
        return None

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
    return Parent(name, source, scoring, outputs - len(scoring.next_tokens) - scoring.has_finished - scoring.has_spare)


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


def new_to(parent: Parent, params: TrainParams, trees: Sequence[Path], scoring: ScoringConfig) -> set[str] | None:
    """The ids of the problems that the parent has not learnt as they are now. None if that may be any of them."""
    ancestry = parent.ancestry
    if not ancestry or parent.head_obstacle(params) or not parent.reads_steps_as(scoring):
        return None
    if set(ancestry.changed_settings(params)).intersection(TARGETS):
        return None
    return ancestry.new_problems(training_trees(trees))


def epochs(new: Sequence[T], old: Sequence[T], params: TrainParams) -> Iterator[list[T]]:
    """The problems of each epoch, in its order. Every epoch replays another draw of the old ones."""
    rng, problems = random.Random(params.seed), list(new)
    for _ in range(params.epochs):
        if old:
            problems = [*new, *rng.sample(old, replayed(len(new), len(old)))]
        rng.shuffle(problems)
        yield list(problems)


def with_lower_rates(params: TrainParams) -> TrainParams:
    rates = {name: RATE_FACTOR * getattr(params, name) for name in ("learning_rate", "head_learning_rate")}
    return params.model_copy(update=rates)


def replayed(new: int, old: int) -> int:
    return min(REPLAY * new, old)
