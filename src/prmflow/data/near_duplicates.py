"""Near-duplicates, whose sets of words overlap (Jaccard), and fingerprints, which find them without their text."""

import base64
import math
import zlib
from array import array
from collections import Counter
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

RUN = 8
"""A template is made of runs of this many words that many logged questions share."""
MIN_QUESTIONS, MIN_SHARE = 5, 0.1
MAX_QUESTIONS = 1000

Run = tuple[str, ...]

MAX_PAIRS = 10**8
"""Up to here every pair is compared. Beyond it, only MinHash's candidates are, which keeps the time linear."""
BLOCK = 2**22
BANDS, BAND_PROBABILITY = 40, 0.16
"""A pair at the threshold shares a band with this probability, so fewer than one in a thousand share none."""
MAX_BUCKET_SIZE = 8

FINGERPRINTS, QUESTIONS = FINGERPRINT_FILES = "fingerprints.json", "trained_on.jsonl"
"""Earlier releases stored the second, with the questions themselves."""
# Stored fingerprints are compared with new ones, so these and the hashes below must never change.
FINGERPRINT_BANDS, WORDS_IN_BAND, BAND = 128, 6, np.dtype("<u2")
MIN_AGREEING = 4
"""Fewer bands may agree by chance, in a large training set. It takes an overlap of about 0.55 to reach this."""
FINGERPRINT_BLOCK = 256


def without_near_duplicates(candidates: list[Problem], held_out: Sequence[Problem], threshold: float) -> list[Problem]:
    if not candidates or not held_out:
        return candidates
    matrix, hashes = _word_sets([*held_out, *candidates])
    if len(candidates) * len(held_out) <= MAX_PAIRS:
        is_duplicate = _by_all_pairs(matrix, len(held_out), threshold)
    else:
        is_duplicate = _by_minhash(matrix, hashes, len(held_out), threshold)
    return [problem for problem, duplicate in zip(candidates, is_duplicate, strict=True) if not duplicate]


def _by_all_pairs(matrix: Any, num_held_out: int, threshold: float) -> NDArray[np.bool_]:
    sizes, held_words = np.diff(matrix.indptr), matrix[:num_held_out].T
    rows, found = max(BLOCK // num_held_out, 1), []
    for start in range(num_held_out, len(sizes), rows):
        shared = (matrix[start : start + rows] @ held_words).toarray()
        jaccard = shared / (sizes[start : start + rows, None] + sizes[:num_held_out] - shared)
        found.append((jaccard >= threshold).any(axis=1))
    return np.concatenate(found)


def _by_minhash(matrix: Any, hashes: NDArray[np.uint64], num_held_out: int, threshold: float) -> NDArray[np.bool_]:
    """Locality-sensitive hashing. Each candidate pair is checked, so no problem is dropped in error."""
    sizes, rng = np.diff(matrix.indptr), np.random.default_rng(0)
    rows_in_band = int(np.clip(math.log(BAND_PROBABILITY) / math.log(min(threshold, 0.99)), 1, 16))
    is_duplicate = np.zeros(len(sizes), bool)
    for _ in range(BANDS):
        beat()
        keys = np.zeros(len(sizes), np.uint64)
        for factor, offset in rng.integers(2**63, size=(rows_in_band, 2), dtype=np.uint64) | np.uint64(1):
            ranks = ((hashes * factor + offset) >> np.uint64(32)).astype(np.uint32)
            keys = keys * factor + np.minimum.reduceat(ranks[matrix.indices], matrix.indptr[:-1])
        order = rng.permutation(num_held_out)  # So that a crowded bucket shows other members in each band.
        order = order[np.argsort(keys[order], kind="stable")]
        queries = num_held_out + np.flatnonzero(~is_duplicate[num_held_out:])
        positions = np.searchsorted(keys[order], keys[queries])
        for _ in range(MAX_BUCKET_SIZE):
            same_key = keys[order[np.minimum(positions, num_held_out - 1)]] == keys[queries]
            in_bucket = (positions < num_held_out) & same_key & ~is_duplicate[queries]
            queries, positions = queries[in_bucket], positions[in_bucket]
            shared = matrix[queries].multiply(matrix[order[positions]]).sum(axis=1)
            is_duplicate[queries] = shared / (sizes[queries] + sizes[order[positions]] - shared) >= threshold
            positions += 1
    return is_duplicate[num_held_out:]


def _word_sets(problems: Sequence[Problem]) -> tuple[Any, NDArray[np.uint64]]:
    """A sparse binary matrix of problems by words, and a hash of each word."""
    from scipy.sparse import csr_array

    vocabulary: dict[str, int] = {}
    columns, ends, template = array("i"), array("q", [0]), _template_of(problems)
    for problem in problems:
        words = _outside(template, problem.wording) or [""]
        columns.extend(sorted({vocabulary.setdefault(word, len(vocabulary)) for word in words}))
        ends.append(len(columns))
    hashes = np.array([zlib.crc32(word.encode(errors="replace")) for word in vocabulary], np.uint64)
    return csr_array((np.ones(len(columns), np.int32), np.asarray(columns), np.asarray(ends))), hashes


def _template_of(problems: Sequence[Problem]) -> set[Run]:
    logged = [problem for problem in problems if FROM_LOG in problem.extra]
    wordings = {tuple(problem.wording) for problem in logged[:: len(logged) // MAX_QUESTIONS + 1]}
    counts = Counter(run for wording in wordings for run in set(_runs(wording)))
    return {run for run, count in counts.items() if count >= max(MIN_QUESTIONS, MIN_SHARE * len(wordings))}


def _outside(template: set[Run], wording: list[str]) -> list[str]:
    """The words that are not part of the template, or all of them if none would be left."""
    if not template:
        return wording
    covered = {start + offset for start, run in enumerate(_runs(wording)) if run in template for offset in range(RUN)}
    return [word for place, word in enumerate(wording) if place not in covered] or wording


def _runs(wording: Sequence[str]) -> list[Run]:
    return [tuple(wording[start : start + RUN]) for start in range(len(wording) - RUN + 1)]


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """A MinHash value would give away the word that it came from. So each band hashes several of them into 16 bits.

    Two problems whose words overlap by J agree in a share of J ** WORDS_IN_BAND of their bands.
    """

    ids: frozenset[str] = frozenset()
    bands: NDArray[np.uint16] = field(default_factory=lambda: np.zeros((0, FINGERPRINT_BANDS), BAND))
    """A row for each distinct set of words."""

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> Self:
        distinct = {problem.id: problem for problem in problems}
        return cls(frozenset(distinct), np.unique(_bands(list(distinct.values())), axis=0))

    def __or__(self, other: Self) -> Self:
        return type(self)(self.ids | other.ids, np.unique(np.concatenate([self.bands, other.bands]), axis=0))

    def seen(self, problems: Sequence[Problem], similarity: float) -> set[str]:
        """The ids of the problems that are among these, or whose words overlap with one's by about `similarity`."""
        seen = {problem.id for problem in problems} & self.ids
        if not (problems and len(self.bands)):
            return seen
        known, own = _one_hot(self.bands).T.tocsr(), _one_hot(_bands(problems))
        needed = max(MIN_AGREEING, math.floor(FINGERPRINT_BANDS * similarity**WORDS_IN_BAND))
        for start in range(0, len(problems), FINGERPRINT_BLOCK):
            agreeing = (own[start : start + FINGERPRINT_BLOCK] @ known).tocoo()
            seen.update(problems[start + row].id for row in np.unique(agreeing.row[agreeing.data >= needed]))
        return seen

    def unseen_trees(self, file: Path, similarity: float) -> Iterator[Tree]:
        seen = self.seen([tree.problem for tree in read_trees(file)], similarity) if self.ids else set()
        return (tree for tree in read_trees(file) if tree.problem.id not in seen)

    def save(self, folder: Path) -> None:
        bands = [base64.b64encode(row.astype(BAND).tobytes()).decode() for row in self.bands]
        write_json(folder / FINGERPRINTS, {"ids": sorted(self.ids), "bands": bands})

    @classmethod
    def load(cls, file: Path) -> Self:
        if file.name == QUESTIONS:
            # The file does not say which questions are from logs, whose template is left out.
            problems = read_problems(file)
            return cls.of(problems) | cls.of(Problem(each.question, "", {FROM_LOG: True}) for each in problems)
        record = read_json(file)
        bands = np.frombuffer(b"".join(map(base64.b64decode, record["bands"])), BAND)
        return cls(frozenset(record["ids"]), bands.reshape(-1, FINGERPRINT_BANDS))

    @classmethod
    def find(cls, file_named: Callable[[str], Path | None]) -> Self | None:
        """Among a model's files. None if it has no record of its training."""
        file = next(filter(None, map(file_named, FINGERPRINT_FILES)), None)
        return cls.load(file) if file else None


def _bands(problems: Sequence[Problem]) -> NDArray[np.uint16]:
    bands = np.zeros((len(problems), FINGERPRINT_BANDS), BAND)
    if not problems:
        return bands
    matrix, hashes = _word_sets(problems)
    for band in range(FINGERPRINT_BANDS):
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

    columns = (bands + (np.arange(FINGERPRINT_BANDS) << 16)).ravel()
    ends = np.arange(0, bands.size + 1, FINGERPRINT_BANDS)
    return csr_array((np.ones(bands.size, np.uint8), columns, ends), (len(bands), FINGERPRINT_BANDS << 16))
