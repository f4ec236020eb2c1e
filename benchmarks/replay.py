"""The embedded engine's samples, drawn again by the stock model with the same random numbers."""

import random
from collections.abc import Sequence
from typing import Any

import harness
import torch

from prmflow.core.completions import Completion
from prmflow.core.files import Record
from prmflow.hardware.devices import resolved
from prmflow.sampling.embedded import EmbeddedEngine, PartialCompletion

LEAST_AGREEMENT_IN_BF16 = 0.97
"""Rounding flips about one draw in a hundred there, and can move a chance by more than any useful tolerance."""
LEAST_AGREEMENT_IN_INT8 = 0.9


def record_drafts(engine: EmbeddedEngine, finished: list[PartialCompletion]) -> None:
    """A completion has only its text, which may be tokenised in another way than it was sampled."""
    completion_of = engine.decoder._completion

    def recording(draft: PartialCompletion) -> Completion | None:
        if completion := completion_of(draft):
            finished.append(draft)
        return completion

    engine.decoder._completion = recording  # type: ignore[method-assign]


def replay(model: Any, drafts: Sequence[PartialCompletion]) -> Record:
    """A token's miss is how far its random number lies from the numbers at which `model` draws that token.

    Each token follows the engine's own earlier ones, so a close draw that rounding flips does not spoil the rest.
    """
    misses = torch.cat([_misses(model, draft) for draft in drafts])
    return {"tokens": len(misses), "agreeing": int((misses == 0).sum()), "largest_miss": misses.max().item()}


def is_faithful(replayed: Record) -> bool:
    if resolved("auto") == "int8":
        return bool(replayed["agreeing"] >= LEAST_AGREEMENT_IN_INT8 * replayed["tokens"])
    if harness.precision() == torch.bfloat16:
        return bool(replayed["agreeing"] >= LEAST_AGREEMENT_IN_BF16 * replayed["tokens"])
    return bool(replayed["largest_miss"] <= harness.tolerance())


@torch.inference_mode()
def _misses(model: Any, draft: PartialCompletion) -> torch.Tensor:
    """For sampling with a temperature above 0 and no `top_p`."""
    request, tokens = draft.job.request, torch.tensor(draft.tokens)[:, None]
    read = torch.tensor([[*draft.job.prompt, *draft.tokens[:-1]]], device=model.device)
    logits = model(read, use_cache=False, logits_to_keep=len(tokens)).logits[0].cpu()
    probabilities = (logits.double() / request.temperature).softmax(1)
    upper = probabilities.cumsum(1).gather(1, tokens)[:, 0]
    lower = upper - probabilities.gather(1, tokens)[:, 0]
    rng = random.Random(request.seed + draft.index)
    points = torch.tensor([rng.random() for _ in draft.tokens], dtype=torch.float64)
    return torch.maximum(lower - points, points - upper).clamp(min=0)
