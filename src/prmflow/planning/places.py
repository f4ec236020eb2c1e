"""Where reward models score: alone, or while a policy samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from prmflow.config.runtime import Runtime
from prmflow.config.sampling import Policy
from prmflow.core.errors import InputError
from prmflow.inference.gpus import GB, Gpus
from prmflow.inference.limits import CACHE_BYTES
from prmflow.inference.shape import Shape
from prmflow.planning.memory import CUDA_BYTES, live_scoring_bytes, scoring_bytes
from prmflow.planning.serving import SHARE, Serving, Stated, cards_named, fit_serving, plan_serving
from prmflow.planning.training import local_ranks

CARDS_A_SCORER = 4
"""A scorer reads in one pass what the policy wrote a token at a time, so it needs fewer cards."""
LEAST_CACHE_BYTES = 1 * GB


@dataclass(frozen=True)
class Places:
    cards: Sequence[int | None]
    """One for each process that scores. None is the CPU."""
    cache_bytes: int = CACHE_BYTES
    """Of each model, for the prefixes that it has read."""
    is_this_process: bool = False

    @property
    def is_on_cpu(self) -> bool:
        return self.cards[0] is None

    def __str__(self) -> str:
        return cards_named(self.cards) if isinstance(self.cards, range) else "the CPU"


ON_CPU = Places([None])


@dataclass(frozen=True)
class Sharing:
    serving: Serving | None
    """None where prmflow lays out no server."""
    places: Places
    device: str = "cuda"
    """What the policy samples on."""


def every_place(runtime: Runtime, gpus: Gpus) -> Places:
    count = local_ranks(runtime.processes, gpus)
    return Places(range(count)) if gpus.count else Places([None] * count, is_this_process=count == 1)


def plan_scoring(shape: Shape, number_bytes: int, runtime: Runtime, gpus: Gpus) -> Places:
    """For evaluation, the gate and a frozen backbone's features: a whole model on each card."""
    # With the smallest of passes, so that nothing is refused that might run.
    if gpus.count and (need := scoring_bytes(shape, number_bytes, 1024) + CUDA_BYTES) > gpus.memory:
        raise InputError(
            f"Scoring holds the whole reward model on one card, which needs about {need / GB:.0f} GB, and there are "
            f"{gpus}. Set train.backbone to a model of at most {0.8 * gpus.memory / number_bytes / 1e9:.0f} billion "
            "weights."
        )
    return every_place(runtime, gpus)


def plan_sharing(
    scorers: Sequence[Shape],
    number_bytes: int,
    shape: Shape | None,
    policy: Policy,
    runtime: Runtime,
    gpus: Gpus,
    samples: bool,
) -> Sharing:
    """`samples` says whether the policy, which has `shape`, samples meanwhile on this machine.

    The scorers get cards of their own if there are enough, else a part of each card, else the CPU.
    """
    places = every_place(runtime, gpus)
    if not gpus.count:
        return Sharing(None, places, "cpu")
    need, models = sum(live_scoring_bytes(each, number_bytes) + CUDA_BYTES for each in scorers), len(scorers) or 1
    spare = int(SHARE * gpus.memory - need) // models

    def on(cards: range, cache_bytes: int) -> Places:
        return Places(cards[: len(places.cards)], cache_bytes) if cache_bytes >= LEAST_CACHE_BYTES else ON_CPU

    if not samples:
        return Sharing(None, on(range(gpus.count), spare))
    if runtime.engine == "embedded":  # It samples on the first card.
        its_own = CACHE_BYTES + (live_scoring_bytes(shape, number_bytes) if shape else 0)
        beside = on(range(1), min(spare - its_own, CACHE_BYTES))
        return Sharing(None, on(range(1, gpus.count), spare) if gpus.count > 1 else beside)

    stated, alone = Stated.read(runtime.vllm_command), plan_serving(shape, policy, runtime, gpus)
    if alone is None:
        return Sharing(None, on(range(1), min(spare, CACHE_BYTES)))
    others = replace(gpus, count=gpus.count - max(1, gpus.count // CARDS_A_SCORER))
    if spare >= LEAST_CACHE_BYTES and (serving := fit_serving(shape, policy, stated, others)):
        first = gpus.count - len(serving.cards)
        return Sharing(replace(serving, cards=range(first, gpus.count)), on(range(first), spare))
    cache_bytes = max(LEAST_CACHE_BYTES, gpus.memory // 10 // models)
    if serving := fit_serving(shape, policy, stated, gpus, need + cache_bytes * models):
        return Sharing(serving, on(range(gpus.count), cache_bytes))
    return Sharing(alone, ON_CPU)
