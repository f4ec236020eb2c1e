"""Fingerprints of a model's training problems. They recognise one or its near-duplicate, and hold no text.

A MinHash value would give away the word that it came from. So each band hashes several of them into 16 bits, and two
problems whose words overlap by J agree in a share of J ** WORDS_IN_BAND of their bands.
"""

import base64
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from prmflow.core.files import digest, read_json, write_json
from prmflow.core.problem import FROM_LOG, Problem, read_problems
from prmflow.core.progress import beat
from prmflow.core.tree import Tree, read_trees
from prmflow.data.near_duplicates import word_sets

FINGERPRINTS, QUESTIONS = FINGERPRINT_FILES = "fingerprints.json", "trained_on.jsonl"
"""Earlier releases stored the second, with the questions themselves."""
# Stored fingerprints are compared with new ones, so these and the hashes below must never change.
BANDS, WORDS_IN_BAND, BAND = 128, 6, np.dtype("<u2")
MIN_AGREEING = 4
"""Fewer bands may agree by chance, in a large training set. It takes an overlap of about 0.55 to reach this."""
BLOCK = 256


@dataclass(frozen=True, eq=False)
class Fingerprints:
    ids: frozenset[str] = frozenset()
    bands: NDArray[np.uint16] = field(default_factory=lambda: np.zeros((0, BANDS), BAND))
    """A row for each distinct set of words."""

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> Self:
        distinct = {problem.id: problem for problem in problems}
        return cls(frozenset(distinct), np.unique(_bands(list(distinct.values())), axis=0))

    def __or__(self, other: "Fingerprints") -> "Fingerprints":
        return Fingerprints(self.ids | other.ids, np.unique(np.concatenate([self.bands, other.bands]), axis=0))

    def seen(self, problems: Sequence[Problem], similarity: float) -> set[str]:
        """The ids of the problems that are among these, or whose words overlap with one's by about `similarity`."""
        seen = {problem.id for problem in problems} & self.ids
        if not (problems and len(self.bands)):
            return seen
        known, own = _one_hot(self.bands).T.tocsr(), _one_hot(_bands(problems))
        needed = max(MIN_AGREEING, math.floor(BANDS * similarity**WORDS_IN_BAND))
        for start in range(0, len(problems), BLOCK):
            agreeing = (own[start : start + BLOCK] @ known).tocoo()
            seen.update(problems[start + row].id for row in np.unique(agreeing.row[agreeing.data >= needed]))
        return seen

    def unseen_trees(self, file: Path, similarity: float) -> Iterator[Tree]:
        seen = self.seen([tree.problem for tree in read_trees(file)], similarity) if self.ids else set()
        return (tree for tree in read_trees(file) if tree.problem.id not in seen)

    def save(self, folder: Path) -> None:
        bands = [base64.b64encode(row.astype(BAND).tobytes()).decode() for row in self.bands]
        write_json(folder / FINGERPRINTS, {"ids": sorted(self.ids), "bands": bands})

    @classmethod
    def load(cls, file: Path) -> "Fingerprints":
        if file.name == QUESTIONS:
            # The file does not say which questions are from logs, whose template is left out.
            problems = read_problems(file)
            return cls.of(problems) | cls.of(Problem(each.question, "", {FROM_LOG: True}) for each in problems)
        record = read_json(file)
        bands = np.frombuffer(b"".join(map(base64.b64decode, record["bands"])), BAND)
        return cls(frozenset(record["ids"]), bands.reshape(-1, BANDS))

    @classmethod
    def find(cls, file_named: Callable[[str], Path | None]) -> "Fingerprints | None":
        """Among a model's files. None if it has no record of its training."""
        file = next(filter(None, map(file_named, FINGERPRINT_FILES)), None)
        return cls.load(file) if file else None


def _bands(problems: Sequence[Problem]) -> NDArray[np.uint16]:
    bands = np.zeros((len(problems), BANDS), BAND)
    if not problems:
        return bands
    matrix, hashes = word_sets(problems)
    for band in range(BANDS):
        beat()
        seeds = np.array([int(digest(band, word), 16) for word in range(WORDS_IN_BAND)], np.uint64)
        ranks = (_mixed(hashes[:, None] ^ seeds) >> np.uint64(32)).astype(np.uint32)
        least = np.minimum.reduceat(ranks[matrix.indices], matrix.indptr[:-1])
        bands[:, band] = _mixed(least ^ seeds).sum(axis=1) >> np.uint64(48)
    return bands


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Each bit of the result depends on all of the input's. The factors are those of SplitMix64."""
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(30))) * np.uint64(factor)
    return values


def _one_hot(bands: NDArray[np.uint16]) -> Any:
    """A column for each value of each band, so that a product counts the bands in which two rows agree."""
    from scipy.sparse import csr_array

    columns, ends = (bands + (np.arange(BANDS) << 16)).ravel(), np.arange(0, bands.size + 1, BANDS)
    return csr_array((np.ones(bands.size, np.uint8), columns, ends), (len(bands), BANDS << 16))
