"""TRL's PRMTrainer, set up to be as fast as it gets: no gradient checkpointing, and batches of like length."""

import tempfile
from collections.abc import Sequence
from typing import Any, TypeVar

import harness
import torch
from transformers import AutoModelForTokenClassification, TrainerCallback

from prmflow.config.training import Train
from prmflow.core.files import Record
from prmflow.inference.source import backbone_source

BATCH = 8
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


def time_trl(rows: Sequence[Record], tokenizer: Any, params: Train, tokens: int, dtype: torch.dtype) -> Record:
    """Times about `tokens` of an epoch over `rows`, after one step to warm up."""
    from datasets import Dataset
    from trl.experimental.prm import PRMConfig, PRMTrainer

    ordered, epoch = sorted(rows, key=lambda row: len(row["input_ids"])), sum(len(row["input_ids"]) for row in rows)
    batches = [ordered[first : first + BATCH] for first in range(0, len(ordered), BATCH)]
    chosen = [row for batch in spread(batches, tokens / epoch) for row in batch]
    model = backbone_source(params).load(AutoModelForTokenClassification, num_labels=2, dtype=dtype)
    model.get_input_embeddings().requires_grad_(not params.freeze_embeddings)
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        settings = PRMConfig(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            bf16=dtype == torch.bfloat16,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
        )
        data = Dataset.from_list([*ordered[:1] * BATCH, *chosen])
        PRMTrainer(model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[clock]).train()
    timed = sum(len(row["input_ids"]) for row in chosen)
    return {"epoch_tokens": epoch, "tokens_timed": timed, "seconds": clock.times[-1] - clock.times[0]}
