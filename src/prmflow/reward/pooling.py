"""A network's outputs, averaged over spans of tokens. Scoring and a frozen backbone's features both come from here."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from prmflow.inference.attention import rope_switch, shares_prefixes, without_cudnn
from prmflow.inference.prefixes import Tokens
from prmflow.reward.encoder import Encoded
from prmflow.reward.packing import Mark, Row, pack
from prmflow.reward.passes import batches, model_inputs

Outputs = Callable[[dict[str, Any], Tensor], Tensor]
"""Takes a forward pass's inputs and token positions, and returns one row per position."""


def span_means(
    network: Any, sequences: Sequence[tuple[Tokens, Sequence[range]]], outputs: Outputs, batch_tokens: int
) -> Tensor:
    """One fp32 row for each span of each sequence, in order. Shared prefixes are computed once."""
    numbers = count()
    paths = [
        (tokens, [(position, number) for span, number in zip(spans, numbers, strict=False) for position in span])
        for tokens, spans in sequences
    ]
    sizes = torch.tensor([len(span) for _, spans in sequences for span in spans])
    sums = None
    for batch, branching in _batches(paths, network.config, batch_tokens):
        inputs, positions, marks = model_inputs(network, batch, branching)
        with without_cudnn():
            own = outputs(inputs, positions).float().cpu()
        if sums is None:
            sums = torch.zeros(len(sizes), own.shape[1])
        sums.index_add_(0, torch.from_numpy(marks), own)
    assert sums is not None
    return sums / sizes[:, None]


def _batches(
    paths: Sequence[tuple[Tokens, list[Mark]]], config: Any, capacity: int
) -> Iterator[tuple[list[Row], bool]]:
    """Each batch, and whether its rows branch. Paths on the two sides of LongRoPE's switch never share one."""
    switch = rope_switch(config)
    for is_long in (False, True):
        if own := [path for path in paths if (len(path[0]) > switch) == is_long]:
            branching = shares_prefixes(config, longest := max(len(tokens) for tokens, _ in own))
            rows = pack(own, max(capacity, 2 * longest), branching)
            yield from ((batch, branching) for batch in batches([[row] for row in rows], capacity, branching))


def at_steps(sequence: Encoded, outputs: Tensor) -> Tensor:
    """Pools one sequence's per-token outputs into one row per scored step."""
    return torch.stack(
        [
            torch.stack([outputs[span.start : span.stop].mean(0) for span in sequence.spans(step)]).mean(0)
            for step in sequence.ends
        ]
    )
