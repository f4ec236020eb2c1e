"""Near-duplicates: problems whose sets of words overlap by a threshold or more (Jaccard)."""

import math
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prmflow.core.problem import Problem
from prmflow.core.progress import beat

MOST_PAIRS = 10**8
"""Up to here every pair is compared. Past it, those that MinHash proposes, which keeps the time linear."""
BLOCK = 2**22
BANDS, BAND_CHANCE = 40, 0.16
"""A pair at the threshold shares a band with this chance, and so none of them less than once in a thousand."""
BUCKET_MEMBERS = 8


def without_near_duplicates(candidates: list[Problem], held_out: Sequence[Problem], threshold: float) -> list[Problem]:
    if not candidates or not held_out:
        return candidates
    matrix, hashes = _word_sets([*held_out, *candidates])
    if len(candidates) * len(held_out) <= MOST_PAIRS:
        is_twin = _by_all_pairs(matrix, len(held_out), threshold)
    else:
        is_twin = _by_minhash(matrix, hashes, len(held_out), threshold)
    return [problem for problem, twin in zip(candidates, is_twin, strict=True) if not twin]


def _word_sets(problems: Sequence[Problem]) -> tuple[Any, NDArray[np.uint64]]:
    """A row of ones for each problem, and a hash of each column's word."""
    from scipy.sparse import csr_array

    vocabulary: dict[str, int] = {}
    columns, ends = array("i"), array("q", [0])
    for problem in problems:
        columns.extend(sorted({vocabulary.setdefault(word, len(vocabulary)) for word in problem.wording or [""]}))
        ends.append(len(columns))
    hashes = np.array([zlib.crc32(word.encode(errors="replace")) for word in vocabulary], np.uint64)
    return csr_array((np.ones(len(columns), np.int32), np.asarray(columns), np.asarray(ends))), hashes


def _by_all_pairs(matrix: Any, held: int, threshold: float) -> NDArray[np.bool_]:
    sizes, held_words, rows, found = np.diff(matrix.indptr), matrix[:held].T, max(BLOCK // held, 1), []
    for start in range(held, len(sizes), rows):
        shared = (matrix[start : start + rows] @ held_words).toarray()
        found.append((shared / (sizes[start : start + rows, None] + sizes[:held] - shared) >= threshold).any(axis=1))
    return np.concatenate(found)


def _by_minhash(matrix: Any, hashes: NDArray[np.uint64], held: int, threshold: float) -> NDArray[np.bool_]:
    """Each proposed pair is checked, so no problem is dropped in error."""
    sizes, rng = np.diff(matrix.indptr), np.random.default_rng(0)
    rows_in_band = int(np.clip(math.log(BAND_CHANCE) / math.log(min(threshold, 0.99)), 1, 16))
    is_twin = np.zeros(len(sizes), bool)
    for _ in range(BANDS):
        beat()
        keys = np.zeros(len(sizes), np.uint64)
        for factor, offset in rng.integers(2**63, size=(rows_in_band, 2), dtype=np.uint64) | np.uint64(1):
            ranks = ((hashes * factor + offset) >> np.uint64(32)).astype(np.uint32)
            keys = keys * factor + np.minimum.reduceat(ranks[matrix.indices], matrix.indptr[:-1])
        order = rng.permutation(held)  # So that a crowded bucket shows other members in each band.
        order = order[np.argsort(keys[order], kind="stable")]
        asking = held + np.flatnonzero(~is_twin[held:])
        places = np.searchsorted(keys[order], keys[asking])
        for _ in range(BUCKET_MEMBERS):
            in_bucket = (places < held) & (keys[order[np.minimum(places, held - 1)]] == keys[asking]) & ~is_twin[asking]
            asking, places = asking[in_bucket], places[in_bucket]
            shared = matrix[asking].multiply(matrix[order[places]]).sum(axis=1)
            is_twin[asking] = shared / (sizes[asking] + sizes[order[places]] - shared) >= threshold
            places += 1
    return is_twin[held:]
