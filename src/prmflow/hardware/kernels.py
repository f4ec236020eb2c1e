"""The loops around a CPU's int8 products, fused so that a row is read from memory once.

As torch operators they would be a dozen passes over each activation. numba compiles them at first use, with no C
compiler, and keeps the result beside this file. NaN in a row gives NaN out, which is how damaged weights are noticed.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba import prange
from numpy import float32, int32, int64, uint8, uint16, uint32
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Array = NDArray[Any]
Loop = TypeVar("Loop")

ROTATIONS = 6
"""So a value is spread over 64 channels, or over fewer where the width has no such factor."""
ZERO_POINT = 128

_caller = threading.local()
"""numba keeps a number of threads for each calling thread, and is slow to set it."""
_lock = threading.Lock()
"""Without OpenMP, numba has threads of its own, which two callers cannot use at once."""
# At its start, numba resets OpenMP's number of threads for the calling thread. torch goes by that number too.
with ThreadPoolExecutor(1) as _starter:
    _starter.submit(numba.get_num_threads).result()


def _compiled(loop: Any, **options: Any) -> Any:
    compiled = numba.njit(fastmath={"reassoc", "contract", "arcp", "nsz"}, error_model="numpy", **options)(loop)
    with suppress(RuntimeError):  # Where no folder can be written, as in some containers, each process compiles.
        compiled.enable_caching()
    return compiled


def _inner(loop: Loop) -> Loop:
    """Inlined, or a process that compiles a kernel would round otherwise than those that load it."""
    return cast(Loop, _compiled(loop, forceinline=True))


def _kernel(loop: Callable[..., None]) -> Callable[..., None]:
    """Takes contiguous tensors for arrays, and fills in the first argument: as many threads as torch runs on."""
    compiled = _compiled(loop, parallel=True, nogil=True)

    def run(*arguments: Any) -> None:
        with _lock:
            if getattr(_caller, "threads", None) != (threads := torch.get_num_threads()):
                numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
                _caller.threads = threads
            compiled(threads, *[each.numpy() if isinstance(each, Tensor) else each for each in arguments])

    return run


@_inner
def _share(count: int, thread: int, threads: int) -> tuple[int, int]:
    return count * int64(thread) // threads, count * (int64(thread) + 1) // threads  # type: ignore[return-value]


@_inner
def _exp(x: np.float32) -> np.float32:
    """Within 0.02%. The library's is a call, which is not vectorised. The limits keep slow subnormals out."""
    power = min(max(x * float32(1.442695), float32(-60)), float32(60)) + float32(127)
    whole = int32(power)
    t = power - float32(whole)
    fraction = float32(1) + t * (float32(0.6951) + t * (float32(0.2276) + t * float32(0.0771)))
    return float32(fraction * int32(whole << 23).view(float32))


@_inner
def _butterflies(values: Floats, into: Floats) -> None:
    half = len(values) // 2
    low, high = values[:half], values[half:]
    for i in range(half):
        into[2 * i], into[2 * i + 1] = (low[i] + high[i]) * float32(0.5**0.5), (low[i] - high[i]) * float32(0.5**0.5)


@_inner
def _quantize_row(values: Floats, scratch: Floats, largest: int, into: Array) -> np.float32:
    """A Hadamard rotation spreads outliers first. Inputs and weights both get it, so their product is unchanged."""
    for turn in range(ROTATIONS):
        if len(values) % (2 << turn) == 0:
            _butterflies(values, scratch[turn % 2])
            values = scratch[turn % 2]
    # Without their sign, floats sort as their bits do, and NaN comes last.
    bits, top = values.view(int32), int32(0)
    for i in range(len(bits)):
        top = max(top, int32(bits[i] & 0x7FFFFFFF))
    scale = (int32(top).view(float32) + float32(1e-12)) / float32(largest)
    for i in range(len(values)):
        into[i] = uint8(int32(values[i] / scale + float32(ZERO_POINT + 0.5)))
    return scale


@_kernel
def quantize(threads: int, rows: Floats, largest: int, is_gated: bool, into: Array, scales: Floats) -> None:
    """Rotates each row, and writes it as bytes within `largest` of ZERO_POINT, with a scale of its own.

    If `is_gated`, a row is the two halves of a SwiGLU, still without their scale in `scales`, and is activated first.
    """
    for thread in prange(threads):
        scratch, (first, end) = np.empty((2, into.shape[1]), float32), _share(len(rows), thread, threads)
        for row in range(first, end):
            values = _swiglu(rows[row], scales[row, 0], scratch[1]) if is_gated else rows[row]
            scales[row, 0] = _quantize_row(values, scratch, largest, into[row])


@_inner
def _swiglu(row: Floats, scale: np.float32, into: Floats) -> Floats:
    gates, values = row[: len(into)], row[len(into) :]
    for i in range(len(into)):
        gate = gates[i] * scale
        into[i] = gate * values[i] * scale / (float32(1) + _exp(-gate))
    return into


@_kernel
def rms_norm(threads: int, rows: Floats, weight: Floats, epsilon: float, into: Floats) -> None:
    for thread in prange(threads):
        first, end = _share(len(rows), thread, threads)
        for row in range(first, end):
            _normalise(rows[row], weight, epsilon, into[row])


@_inner
def _normalise(values: Floats, weight: Floats, epsilon: float, into: Floats) -> None:
    squares = float32(0)
    for i in range(len(values)):
        squares += values[i] * values[i]
    scale = float32(1 / np.sqrt(squares / len(values) + epsilon))
    for i in range(len(values)):
        into[i] = values[i] * scale * weight[i]


@_kernel
def attend_own(
    threads: int, queries: Floats, new: Floats, cache: Array, table: Array, spans: Array, shared: Floats, into: Floats
) -> None:
    """One token's attention for each rollout, over exactly the keys that it has. Those are kept as bf16's bits.

    `queries` and `into` are [key heads, group * rollouts, size], and `cache` is [slots, 2, key heads, size]. A row of
    `table` lists a rollout's slots, and one of `spans` how many keys it has of the preamble and of its own. The last
    of its own are in `new`, [2, key heads, rollouts, size]. `shared` has the logits on the preamble. They become
    weights, by which the caller adds the preamble's values.
    """
    for thread in prange(threads):
        scratch = np.empty(shared.shape[2] + table.shape[1], float32)
        first, end = _share(len(table) * len(queries), thread, threads)
        for task in range(first, end):
            rollout, head = divmod(task, len(queries))
            slots, span = table[rollout], spans[rollout]
            if head == 0:
                scratch[0] = _fetch(cache.reshape(len(cache), -1), slots[: span[1]])
            _to_bf16(new[0, head, rollout], cache[slots[span[1] - 1], 0, head])
            _to_bf16(new[1, head, rollout], cache[slots[span[1] - 1], 1, head])
            for row in range(rollout, queries.shape[1], len(table)):
                _attend(queries[head, row], cache, head, slots, span, shared[head, row], scratch, into[head, row])


@_inner
def _fetch(cache: Array, slots: Array) -> int:
    """Touches each cache line of the slots. A loop that does nothing else waits for many lines at once."""
    total = 0
    for slot in slots:
        for i in range(0, cache.shape[1], 32):
            total += cache[slot, i]
    return total


@_inner
def _attend(
    query: Floats, cache: Array, head: int, slots: Array, span: Array, shared: Floats, scratch: Floats, into: Floats
) -> None:
    """Four tokens at a time, since a head is so short that a loop's set-up costs as much as its work."""
    start, length = span[0], span[1]
    own = scratch[start:]
    for j in range(start):
        scratch[j] = shared[j]
    for j in range(0, length, 4):
        p, q, r, s = slots[j], slots[j + 1], slots[j + 2], slots[j + 3]
        a = b = c = d = float32(0)
        for i in range(len(query)):
            a, b = a + query[i] * _from_bf16(cache[p, 0, head, i]), b + query[i] * _from_bf16(cache[q, 0, head, i])
            c, d = c + query[i] * _from_bf16(cache[r, 0, head, i]), d + query[i] * _from_bf16(cache[s, 0, head, i])
        own[j], own[j + 1], own[j + 2], own[j + 3] = a, b, c, d
    _softmax(scratch[: start + length])
    for j in range(start):
        shared[j] = scratch[j]
    shared[start:], own[length : length + 3], into[:] = 0, 0, 0
    for j in range(0, length, 4):
        p, q, r, s = slots[j], slots[j + 1], slots[j + 2], slots[j + 3]
        a, b, c, d = own[j], own[j + 1], own[j + 2], own[j + 3]
        for i in range(len(into)):
            first = a * _from_bf16(cache[p, 1, head, i]) + b * _from_bf16(cache[q, 1, head, i])
            into[i] += first + c * _from_bf16(cache[r, 1, head, i]) + d * _from_bf16(cache[s, 1, head, i])


@_kernel
def masked_softmax(threads: int, logits: Array, mask: Array) -> None:
    """In place, on bf16's bits. `mask` is added first. Its rows repeat along those of `logits`."""
    for thread in prange(threads):
        weights, (first, end) = np.empty(logits.shape[1], float32), _share(len(logits), thread, threads)
        for row in range(first, end):
            _add_bf16(logits[row], mask[row % len(mask)], weights)
            _softmax(weights)
            _to_bf16(weights, logits[row])


@_inner
def _add_bf16(a: Array, b: Array, into: Floats) -> None:
    for i in range(len(into)):
        into[i] = _from_bf16(a[i]) + _from_bf16(b[i])


@_inner
def _softmax(logits: Floats) -> None:
    # The compiler vectorises a maximum of integers, and not one of floats. With this flip, their bits sort as they do.
    bits, top, total = logits.view(int32), int32(-(2**31)), float32(0)
    for i in range(len(bits)):
        top = max(top, int32(bits[i] ^ (bits[i] >> 31 & 0x7FFFFFFF)))
    largest = int32(top ^ (top >> 31 & 0x7FFFFFFF)).view(float32)
    for i in range(len(logits)):
        logits[i] = _exp(logits[i] - largest)
        total += logits[i]
    for i in range(len(logits)):
        logits[i] *= float32(1) / total


@_inner
def _to_bf16(values: Floats, into: Array) -> None:
    bits = values.view(uint32)
    for i in range(len(bits)):
        into[i] = uint16(uint32(bits[i] + 0x8000) >> 16)


@_inner
def _from_bf16(bits: np.uint16) -> np.float32:
    return uint32(uint32(bits) << 16).view(float32)
