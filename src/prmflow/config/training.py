"""The parameters of the train stage."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from prmflow.config.methods import OBJECTIVES
from prmflow.config.section import Name, NonNegative, Section, Share, or_import_path
from prmflow.config.versions import PIN
from prmflow.core.tree import REVIEW

FINE_TUNING_ONLY = (
    *("epochs", "batch_size", "learning_rate", "head_learning_rate", "warmup", "weight_decay", "max_grad_norm"),
    *("lora_rank", "lora_alpha", "tune_epochs", "tune_learning_rate", "freeze_embeddings", "micro_batch_tokens"),
    *("gradient_checkpointing", "zero_stage"),
)
REVIEW_WEIGHT = 8.0
"""Reviews are few, and are aimed at what the model gets wrong."""


class Frozen(Section):
    depths: Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1)] = [0.5, 0.6, 0.7]
    """Candidate layers for the features, as fractions of the model's depth. The deepest sets the cost."""
    question: Name | None = None
    """Asked after each sentence, for a head on averaged features; null fits the head on each token of the steps."""


class Train(Section):
    """The reward model and its training."""

    mode: Literal["fine_tune", "frozen"] = "fine_tune"
    """Fine-tune the backbone with DeepSpeed, or freeze it and fit a linear head on cached features (for CPUs)."""
    backbone: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """Hub name or folder of the model to start from, or for a warm start a version, as in models:/prm@champion."""
    revision: Name = "main"
    """Hub branch, tag or commit of the backbone."""
    parent: Annotated[str, Field(pattern=f"^{PIN}$")] | None = None
    """The version that a backbone in the registry stands for. `prmflow run` keeps this current."""
    view: Literal["full", "math", "last_expression", "next_thought"] = "full"
    """Which part of the steps the model sees."""
    loss: Annotated[str, or_import_path(*OBJECTIVES)] = "soft"
    """The objective: chain, soft, hard, visit_weighted, pairwise, three_class, outcome, or an import path."""
    neutral: Literal["positive", "negative"] = "positive"
    """Which class neutral joins: in labels if the loss has no neutral class, and in scores until calibration."""
    pair_gap: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """With `pairwise`: two sibling steps are a pair when their values differ by more than this."""
    pair_target: Literal["hard", "soft"] = "hard"
    """With `pairwise`: prefer the better step with probability 1 (`hard`) or (1 + p - q) / 2 (`soft`)."""
    stop_at_first_error: bool = False
    """Drop the labels of steps that follow a wrong step. `chain` has no need of it."""
    min_visits: PositiveInt = 1
    """Drop labels that rest on fewer rollouts than this. A step seen once has only an outcome label."""
    source_weights: dict[str, NonNegative] = {}
    """Weights of labels by their source, as in `{judge: 0.5}`. A review weighs 8 and others 1 unless named here."""
    epochs: PositiveInt = 2
    """Passes over the labels."""
    batch_size: PositiveInt = 2
    """Problems per optimizer step, over all processes."""
    learning_rate: PositiveFloat = 5e-5
    """Peak learning rate of the backbone."""
    head_learning_rate: PositiveFloat = 1e-3
    """Peak learning rate of the new head."""
    warmup: Share = 0.1
    """Fraction of optimizer steps used for warmup; the learning rate then decays linearly."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegative = 1.0
    """Gradient clipping; 0 turns it off."""
    lora_rank: PositiveInt | None = None
    """Train LoRA adapters of this rank, which are merged on export; null trains all weights."""
    lora_alpha: PositiveInt = 32
    """LoRA's update is scaled by `lora_alpha / lora_rank`."""
    tune_epochs: NonNegativeInt = 0
    """Epochs of supervised fine-tuning (SFT) on the reference solutions, before training on labels."""
    tune_learning_rate: PositiveFloat = 2e-5
    """Peak learning rate of SFT."""
    freeze_embeddings: bool = True
    """Do not train the token embeddings."""
    max_length: PositiveInt = 1024
    """Maximum tokens of a question and its steps. Labels past it, or past the context, are dropped and counted."""
    micro_batch_tokens: PositiveInt = 1024
    """Tokens per forward pass; gradients accumulate until the batch is done."""
    gradient_checkpointing: bool = False
    """Recompute activations to save memory."""
    zero_stage: Literal["auto", 0, 1, 2, 3] = 0
    """DeepSpeed's ZeRO stage; `auto` is the fastest that fits the GPUs."""
    precision: Literal["auto", "bf16", "fp32", "int8"] = "auto"
    """`auto` is int8 for a frozen backbone on x86 without AMX; otherwise bf16 if the hardware has it, or fp32."""
    seed: NonNegativeInt = 0
    """Seeds the order of problems and dropout, or a frozen backbone's cross-validation folds."""
    frozen: Frozen = Frozen()

    @property
    def is_warm(self) -> bool:
        """Whether the backbone is in the registry."""
        return self.backbone.startswith("models:")

    def weight_of(self, source: str) -> float:
        return self.source_weights.get(source, REVIEW_WEIGHT if source == REVIEW else 1.0)

    @property
    def unused(self) -> list[str]:
        """The fine-tuning settings that were changed although the backbone is frozen, and so have no effect."""
        changed = self.model_dump(exclude_defaults=True)
        return [f"train.{name}" for name in FINE_TUNING_ONLY if name in changed and self.mode == "frozen"]
