"""The optimizer step on DeepSpeed. The same code runs on one CPU process and on many GPUs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR

from prmflow.config.training import Train
from prmflow.inference.attention import without_cudnn
from prmflow.planning.memory import ZeroConfig
from prmflow.reward.packing import Bundle, pack
from prmflow.reward.passes import batches, marked_logits
from prmflow.training.backbone import export, head_parameters
from prmflow.training.deepspeed_internals import consolidated_state_dict
from prmflow.training.examples import Examples
from prmflow.training.zero import deepspeed_config

# Under ZeRO 2 and 3 each backward pass is a collective, so a rank with nothing left to do runs this row.
[IDLE_ROW] = pack([((0,), [])], capacity=1, branching=False)


class Trainer:
    def __init__(self, network: Any, params: Train, zero: ZeroConfig, total_steps: int) -> None:
        self._network, self._params, self._zero = network, params, zero
        body = [each for each in network.base_model.parameters() if each.requires_grad]
        groups = [{"params": body, "lr": params.learning_rate}]
        if head := head_parameters(network):  # A language model's head may be its embeddings.
            groups.append({"params": head, "lr": params.head_learning_rate})
        optimizer = torch.optim.AdamW(groups, weight_decay=params.weight_decay, fused=True)
        # Linear warm-up and decay. Neither end is zero, since a short run has no step to waste.
        peak = max(1, round(params.warmup * total_steps))
        schedule = LambdaLR(
            optimizer, lambda step: min((step + 1) / peak, (total_steps - step) / (total_steps - peak + 1))
        )
        config = deepspeed_config(params, zero, network.dtype)
        self.engine, *_ = deepspeed.initialize(model=network, optimizer=optimizer, lr_scheduler=schedule, config=config)

    @without_cudnn()
    def step(self, bundles: Sequence[Bundle], examples: Examples) -> float:
        """One optimizer step. Each rank takes its share of the same `bundles`. Returns the weighted mean loss."""
        weight, total = examples.weight_of(bundles), torch.zeros((), device=self.engine.device)
        for loss in self._losses(bundles, examples):
            # Divided by the whole step's weight, so that batching changes nothing. DeepSpeed averages over the ranks.
            self.engine.backward(loss * dist.get_world_size() / weight, scale_wrt_gas=False)
            total += loss.detach()
        self.engine.step()
        dist.all_reduce(total)
        return total.item() / weight

    @without_cudnn()
    @torch.no_grad()
    def loss_on(self, examples: Examples) -> float:
        """The weighted mean loss, with no update."""
        bundles = [bundle for own in examples.problems for bundle in own]
        self.engine.eval()
        total = torch.stack(list(self._losses(bundles, examples))).sum()
        self.engine.train()
        dist.all_reduce(total)
        return total.item() / examples.weight_of(bundles)

    @property
    def grad_norm(self) -> float | None:
        """Of the last step, before clipping. In fp32 without ZeRO, DeepSpeed computes it only to clip."""
        return None if (norm := self.engine.get_global_grad_norm()) is None else float(norm)

    def _losses(self, bundles: Sequence[Bundle], examples: Examples) -> Iterator[torch.Tensor]:
        """Of this rank's micro-batches, of which every rank has equally many."""
        rank, ranks = dist.get_rank(), dist.get_world_size()
        by_size = sorted(bundles, key=lambda rows: sum(map(len, rows)))
        capacity, branching = self._params.micro_batch_tokens, examples.branching
        shares = [list(batches(by_size[each::ranks], capacity, branching)) for each in range(ranks)]
        for index in range(max(map(len, shares))):
            batch = shares[rank][index] if index < len(shares[rank]) else [IDLE_ROW]
            yield examples.loss_of(*marked_logits(self._network, batch, branching, self.engine))

    def save(self, folder: Path) -> None:
        """Every rank must call this: under ZeRO-3, each holds a part of the weights."""
        weights = consolidated_state_dict(self.engine) if self._zero.stage == 3 else self._network.state_dict()
        if dist.get_rank() == 0:
            export(self._network, weights, self._params, folder)
