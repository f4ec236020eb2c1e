"""Where reward models score: alone, or while a policy samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from prmflow.config.params import Params
from prmflow.config.runtime import Runtime
from prmflow.errors import InputError
from prmflow.models.gpus import GB, Gpus
from prmflow.models.limits import CACHE_BYTES
from prmflow.models.shape import Shape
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


def plan_sharing(scorers: Sequence[Shape], policy: Shape | None, params: Params, gpus: Gpus, samples: bool) -> Sharing:
    """`samples` says whether a policy samples meanwhile on this machine.

    The scorers get cards of their own if there are enough, else a part of each card, else the CPU.
    """
    places = every_place(params.runtime, gpus)
    if not gpus.count:
        return Sharing(None, places, "cpu")
    need = sum(live_scoring_bytes(shape, 2) + CUDA_BYTES for shape in scorers)
    spare = int(SHARE * gpus.memory - need) // max(len(scorers), 1)
    fits, on_cpu = spare >= LEAST_CACHE_BYTES, Places([None])
    if not samples:
        return Sharing(None, replace(places, cache_bytes=spare) if fits else on_cpu)

    if params.runtime.engine == "embedded":  # It samples on the first card.
        if gpus.count > 1 and fits:
            return Sharing(None, Places(range(1, gpus.count)[: len(places.cards)], spare))
        beside = spare - CACHE_BYTES - (live_scoring_bytes(policy, 2) if policy else 0)
        return Sharing(None, Places(range(1)) if beside >= CACHE_BYTES else on_cpu)

    stated, alone = Stated.read(params.runtime.vllm_command), plan_serving(policy, params, gpus)
    if alone is None:
        return Sharing(None, Places(range(1)) if fits else on_cpu)
    others = replace(gpus, count=gpus.count - max(1, gpus.count // CARDS_A_SCORER))
    if fits and (serving := fit_serving(policy, params, stated, others)):
        first = gpus.count - len(serving.cards)
        return Sharing(
            replace(serving, cards=range(first, gpus.count)), Places(range(first)[: len(places.cards)], spare)
        )
    cache_bytes = max(LEAST_CACHE_BYTES, gpus.memory // 10 // len(scorers))
    if serving := fit_serving(policy, params, stated, gpus, need + cache_bytes * len(scorers)):
        return Sharing(serving, replace(places, cache_bytes=cache_bytes))
    return Sharing(alone, on_cpu)
