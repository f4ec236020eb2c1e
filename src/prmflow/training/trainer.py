"""DeepSpeed's engine: its config, its steps and its checkpoints.

The same code runs on one CPU process and on many GPUs. Every rank must make each call.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import deepspeed
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from prmflow.config.hub import backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.files import flush_to_disk, read_json, remove, write_json
from prmflow.core.progress import beat, note
from prmflow.hardware.devices import has_bf16
from prmflow.hardware.gpus import present_gpus
from prmflow.hardware.layout import TrainingPlan
from prmflow.hardware.memory import BUCKET_ELEMENTS, GATHERED_ELEMENTS, ZeroConfig
from prmflow.hardware.shape import ModelShape
from prmflow.model.attention import without_cudnn
from prmflow.model.packing import Bundle, batches, marked_logits, pack
from prmflow.training.backbone import export, head_parameters
from prmflow.training.deepspeed_internals import checkpoint_files, consolidated_state_dict, skip_compiling_extensions
from prmflow.training.examples import Examples, tokens_in

STATE_FILE = "state.json"
# Under ZeRO 2 and 3 each backward pass is a collective, so a rank with nothing left to do runs this row.
[IDLE_ROW] = pack([((0,), [])], capacity=1, branching=False)


class Trainer:
    def __init__(self, network: Any, params: TrainParams, zero: ZeroConfig, total_steps: int) -> None:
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
        by_size = sorted(bundles, key=lambda rows: tokens_in([rows]))
        capacity, branching = self._params.micro_batch_tokens, examples.branching
        shares = [list(batches(by_size[each::ranks], capacity, branching)) for each in range(ranks)]
        for index in range(max(map(len, shares))):
            batch = shares[rank][index] if index < len(shares[rank]) else [IDLE_ROW]
            yield examples.loss_of(*marked_logits(self._network, batch, branching, self.engine))

    def save(self, folder: Path) -> None:
        weights = consolidated_state_dict(self.engine) if self._zero.stage == 3 else self._network.state_dict()
        if dist.get_rank() == 0:
            export(self._network, weights, self._params, folder)


def choose_zero_config(params: TrainParams, offload: str) -> ZeroConfig:
    """Each rank plans for its own GPU, which only it can see, and all take the plan that needs the least memory."""
    shape = ModelShape.of_source(backbone_source(params))
    assert shape is not None, "check_backbone has refused any other model"
    own = TrainingPlan(shape, params, offload, present_gpus(), dist.get_world_size(), has_bf16()).plan()
    choices = [own] * dist.get_world_size()
    dist.all_gather_object(choices, own)
    return max(choices, key=lambda zero: (zero.stage, ("none", "optimizer", "all").index(zero.offload)))


def deepspeed_config(params: TrainParams, zero: ZeroConfig, dtype: torch.dtype) -> dict[str, Any]:
    if not torch.cuda.is_available():
        skip_compiling_extensions()
    sharding: dict[str, Any] = {
        "stage": zero.stage,
        "overlap_comm": False,
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "allgather_bucket_size": BUCKET_ELEMENTS,
        "stage3_prefetch_bucket_size": BUCKET_ELEMENTS,
        "stage3_param_persistence_threshold": BUCKET_ELEMENTS // 200,  # Norms and biases are not sharded.
        "sub_group_size": GATHERED_ELEMENTS,
        "stage3_max_live_parameters": GATHERED_ELEMENTS,
        "stage3_max_reuse_distance": GATHERED_ELEMENTS,
    }
    if zero.offload != "none":
        sharding["offload_optimizer"] = {"device": "cpu"}
    if zero.offload == "all":
        sharding["offload_param"] = {"device": "cpu"}
    return {
        # Batches are measured in tokens and cut by the trainer, which also says when accumulation ends.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": params.max_grad_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
        # In bf16, a sum over hundreds of micro-batches is off by a percent or two.
        "data_types": {"grad_accum_dtype": "fp32"},
        # torch's fused AdamW runs on the CPU too, and DeepSpeed's own would have to be compiled.
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": sharding,
    }


@contextmanager
def loading_in_shards(params: TrainParams, zero: ZeroConfig, dtype: torch.dtype) -> Iterator[None]:
    """Under ZeRO-3, a model that is loaded in this block is sharded as it loads, so no rank holds all of it."""
    # transformers keeps only a weak reference to this object.
    config = HfDeepSpeedConfig(deepspeed_config(params, zero, dtype))
    try:
        yield
    finally:
        del config
        unset_hf_deepspeed_config()


class Checkpoints:
    """The last two are kept, so a damaged one costs only the steps since the one before."""

    def __init__(self, engine: Any, zero: ZeroConfig, folder: Path, seconds: float) -> None:
        # The optimizer's state is sharded by rank and by stage, and has the precision of its weights.
        self._folder = folder / f"{dist.get_world_size()}-ranks-{engine.module.dtype}-zero{zero.stage}-{zero.offload}"
        self._engine, self._seconds, self._saved_at = engine, seconds, time.monotonic()
        self._latest = 0
        """The step of the last checkpoint that is known to be intact."""

    def resume(self) -> list[float]:
        """Returns the loss of each step that is already done."""
        steps = [int(each.name.removeprefix("step-")) for each in self._folder.glob("step-*")]
        for step in sorted(steps, reverse=True):
            if (losses := self._losses_up_to(step)) and self._is_intact(step):
                self._engine.load_checkpoint(str(self._folder), f"step-{step}")
                self._latest = step
                return losses
        return []

    def save_if_due(self, losses: list[float]) -> None:
        is_due = torch.tensor(int(time.monotonic() - self._saved_at >= self._seconds), device=self._engine.device)
        dist.broadcast(is_due, src=0)
        if not is_due:
            return
        step = len(losses)
        if dist.get_rank() == 0:  # Deleted first, so that the disk never holds three checkpoints.
            for old in set(self._folder.glob("step-*")) - {self._folder / f"step-{self._latest}"}:
                remove(old)
        dist.barrier()
        self._engine.save_checkpoint(str(self._folder), f"step-{step}", save_latest=False)
        for file in self._own_files(step):
            flush_to_disk(file)
        dist.barrier()
        if dist.get_rank() == 0:
            for file in self._state_files(step):
                write_json(file, {"losses": losses})
        dist.barrier()
        beat()
        self._latest, self._saved_at = step, time.monotonic()

    def _losses_up_to(self, step: int) -> list[float]:
        """The losses stored with a checkpoint, or an empty list if it was not saved completely."""
        for file in filter(Path.exists, self._state_files(step)):
            try:
                losses: list[float] = read_json(file)["losses"]
            except InputError:
                note_on_rank_0(f"warning: {file} is damaged, and is passed over.")
                continue
            if len(losses) >= step:
                return losses[:step]
        return []

    def _is_intact(self, step: int) -> bool:
        """Checked before any rank loads, since one that failed halfway would leave the others waiting."""
        by_rank: list[list[Path]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(by_rank, [file for file in self._own_files(step) if not _passes_checksums(file)])
        damaged = [file for own in by_rank for file in own]
        for file in damaged:
            note_on_rank_0(f"warning: {file} is damaged or missing, so training does not resume from step {step}.")
        beat()
        return not damaged

    def _own_files(self, step: int) -> list[Path]:
        return checkpoint_files(self._engine, self._folder, f"step-{step}")

    def _state_files(self, step: int) -> list[Path]:
        """Two copies of the losses so far. They are written last, so either shows that the checkpoint is complete."""
        return [self._folder / f"step-{step}" / STATE_FILE, self._folder / STATE_FILE]


def _passes_checksums(file: Path) -> bool:
    """torch saves a zip archive, and does not verify its checksums when it loads one."""
    try:
        with ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception:  # What zipfile raises depends on where the damage is.
        return False


def note_on_rank_0(message: str) -> None:
    if dist.get_rank() == 0:
        note(message)
