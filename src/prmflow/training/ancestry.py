"""What a model and its ancestors have learnt from. It is stored with a version, and read by a warm start from it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from prmflow.config.training import Train
from prmflow.core.files import Record, digest, read_json, write_json
from prmflow.core.progress import beat
from prmflow.core.tree import REVIEW, Tree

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
    def params(self) -> Train:
        return Train(**{name: value for name, value in self.train.items() if name in Train.model_fields})

    def changed_settings(self, params: Train) -> list[str]:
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
