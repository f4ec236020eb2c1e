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
from prmflow.data.templates import outside, template_of

MAX_PAIRS = 10**8
"""Up to here every pair is compared. Beyond it, only MinHash's candidates are, which keeps the time linear."""
BLOCK = 2**22
BANDS, BAND_PROBABILITY = 40, 0.16
"""A pair at the threshold shares a band with this probability, so fewer than one in a thousand share none."""
MAX_BUCKET_SIZE = 8


def without_near_duplicates(candidates: list[Problem], held_out: Sequence[Problem], threshold: float) -> list[Problem]:
    if not candidates or not held_out:
        return candidates
    matrix, hashes = word_sets([*held_out, *candidates])
    if len(candidates) * len(held_out) <= MAX_PAIRS:
        is_duplicate = _by_all_pairs(matrix, len(held_out), threshold)
    else:
        is_duplicate = _by_minhash(matrix, hashes, len(held_out), threshold)
    return [problem for problem, duplicate in zip(candidates, is_duplicate, strict=True) if not duplicate]


def word_sets(problems: Sequence[Problem]) -> tuple[Any, NDArray[np.uint64]]:
    """A sparse binary matrix of problems by words, and a hash of each word."""
    from scipy.sparse import csr_array

    vocabulary: dict[str, int] = {}
    columns, ends, template = array("i"), array("q", [0]), template_of(problems)
    for problem in problems:
        words = outside(template, problem.wording) or [""]
        columns.extend(sorted({vocabulary.setdefault(word, len(vocabulary)) for word in words}))
        ends.append(len(columns))
    hashes = np.array([zlib.crc32(word.encode(errors="replace")) for word in vocabulary], np.uint64)
    return csr_array((np.ones(len(columns), np.int32), np.asarray(columns), np.asarray(ends))), hashes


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
