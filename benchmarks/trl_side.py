"""TRL's PRMTrainer, set up to be as fast as it gets: no checkpointing, batches of like length, no cuDNN plans.

It is TRL 1.13's, the last release that has one.
"""

import tempfile
from collections.abc import Sequence
from typing import Any, TypeVar

import harness
import torch
from transformers import AutoModelForTokenClassification, TrainerCallback

from prmflow.config.hub import backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.core.files import Record
from prmflow.model.attention import without_cudnn

CPU_BATCH = 8
GPU_BATCH_TOKENS = 16384
"""On a GPU a batch has as many rows as keep the longest batch within this, which fills 80 GB at 1.5B weights."""
IGNORED = -100

Item = TypeVar("Item")


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(harness.now())


def spread(ordered: Sequence[Item], share: float) -> list[Item]:
    """That share of the items, at even distances."""
    count = min(max(round(share * len(ordered)), 1), len(ordered))
    return [ordered[(2 * n + 1) * len(ordered) // (2 * count)] for n in range(count)]


def tokenised(rows: Sequence[Record], tokenizer: Any) -> list[Record]:
    from trl.experimental.prm import PRMTrainer

    return [PRMTrainer.tokenize_row(row, tokenizer, "\n", None, None, False, False) for row in rows]


def labelled_prefixes(rows: Sequence[Record]) -> set[tuple[tuple[int, ...], float]]:
    return {
        (tuple(row["input_ids"][: place + 1]), label)
        for row in rows
        for place, label in enumerate(row["labels"])
        if label != IGNORED
    }


def time_trl(rows: Sequence[Record], tokenizer: Any, params: TrainParams, tokens: int, dtype: torch.dtype) -> Record:
    """Times about `tokens` of an epoch over `rows`, after warming up: one step on a CPU, and all of them on a GPU."""
    from datasets import Dataset
    from trl.experimental.prm import PRMConfig, PRMTrainer

    ordered, epoch = sorted(rows, key=lambda row: len(row["input_ids"])), sum(len(row["input_ids"]) for row in rows)
    on_gpu = torch.cuda.is_available()
    size = max(1, GPU_BATCH_TOKENS // len(ordered[-1]["input_ids"])) if on_gpu else CPU_BATCH
    batches = [ordered[first : first + size] for first in range(0, len(ordered), size)]
    chosen = [row for batch in spread(batches, tokens / epoch) for row in batch]
    # Filled up to whole batches, so that the timed ones start where they should.
    warm_up = [*chosen, *chosen[-1:] * (-len(chosen) % size)] if on_gpu else ordered[:1] * size
    model = backbone_source(params).load(AutoModelForTokenClassification, num_labels=2, dtype=dtype)
    model.get_input_embeddings().requires_grad_(False)
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        settings = PRMConfig(
            folder,
            per_device_train_batch_size=size,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            bf16=dtype == torch.bfloat16,
            use_cpu=not on_gpu,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
        )
        data = Dataset.from_list([*warm_up, *chosen])
        with without_cudnn():
            PRMTrainer(model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[clock]).train()
    timed = sum(len(row["input_ids"]) for row in chosen)
    seconds = clock.times[-1] - clock.times[len(warm_up) // size - 1]
    return {"epoch_tokens": epoch, "tokens_timed": timed, "seconds": seconds}
