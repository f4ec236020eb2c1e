"""The parameters of the train stage."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from prmflow.config.methods import OBJECTIVES
from prmflow.config.section import Name, NonNegative, Section, Share, or_import_path

FINE_TUNING_ONLY = (
    *("epochs", "batch_size", "learning_rate", "head_learning_rate", "warmup", "weight_decay", "max_grad_norm"),
    *("lora_rank", "lora_alpha", "tune_epochs", "tune_learning_rate", "freeze_embeddings", "micro_batch_tokens"),
    *("gradient_checkpointing", "zero_stage"),
)


class Frozen(Section):
    depths: Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1)] = [0.5, 0.6, 0.7]
    """The layers to choose among, as shares of all. The deepest sets what a pass costs."""
    question: Name | None = "Is the last step correct?"
    """Asked after each step, on a branch that later steps do not see; null reads only the steps, which is faster."""


class Train(Section):
    """The reward model and its training."""

    mode: Literal["fine_tune", "frozen"] = "fine_tune"
    """Fine-tune the backbone with DeepSpeed, or fit a linear head on its stored features, which suits a CPU."""
    backbone: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """Hub name or folder of the language model to start from."""
    revision: Name = "main"
    """Hub branch, tag or commit of the backbone."""
    view: Literal["full", "math", "last_expression", "next_thought"] = "full"
    """What the model sees of the steps."""
    loss: Annotated[str, or_import_path(*OBJECTIVES)] = "soft"
    """The objective: soft, hard, visit_weighted, pairwise, three_class, outcome, or an import path."""
    neutral: Literal["positive", "negative"] = "positive"
    """How neutral counts: as a label under a loss with no class for it, and in a score until that is tuned."""
    pair_gap: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """With `pairwise`: two sibling steps are a pair when their values differ by more than this."""
    pair_target: Literal["hard", "soft"] = "hard"
    """With `pairwise`: the better step is preferred outright, or with chance (1 + p - q) / 2."""
    stop_at_first_error: bool = False
    """Leave out the labels below a wrong step."""
    min_visits: PositiveInt = 1
    """Leave out steps seen by fewer rollouts. A step seen once has only an outcome label."""
    epochs: PositiveInt = 2
    """Passes over the labels."""
    batch_size: PositiveInt = 2
    """Problems per optimizer step, over all processes."""
    learning_rate: PositiveFloat = 5e-5
    """Peak rate of the backbone."""
    head_learning_rate: PositiveFloat = 1e-3
    """Peak rate of the new head."""
    warmup: Share = 0.1
    """Share of steps over which the rate rises; it then falls linearly."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegative = 1.0
    """Gradient clipping; 0 turns it off."""
    lora_rank: PositiveInt | None = None
    """Train LoRA adapters of this rank, which are merged on export; null trains all weights."""
    lora_alpha: PositiveInt = 32
    """LoRA's update is scaled by this over the rank."""
    tune_epochs: NonNegativeInt = 0
    """Passes over the problems' worked solutions, as a language model, before the labels."""
    tune_learning_rate: PositiveFloat = 2e-5
    """Peak rate of those passes."""
    freeze_embeddings: bool = True
    """Leave the token embeddings as they are."""
    max_length: PositiveInt = 1024
    """Most tokens of a question and its steps. Labels past it are dropped and counted."""
    micro_batch_tokens: PositiveInt = 1024
    """Tokens per forward pass; gradients accumulate until the batch is done."""
    gradient_checkpointing: bool = False
    """Recompute activations to save memory."""
    zero_stage: Literal["auto", 0, 1, 2, 3] = 0
    """DeepSpeed's ZeRO stage; `auto` is the fastest that fits the GPUs."""
    precision: Literal["auto", "bf16", "fp32", "int8"] = "auto"
    """`auto` is int8 for a frozen backbone on x86 without AMX; otherwise bf16 if the hardware has it, or fp32."""
    seed: NonNegativeInt = 0
    """Seeds the order of problems, and any dropout; or the folds of a frozen backbone's head."""
    frozen: Frozen = Frozen()

    @property
    def unused(self) -> list[str]:
        """The settings that were changed, and mean nothing to a frozen backbone."""
        changed = self.model_dump(exclude_defaults=True)
        return [f"train.{name}" for name in FINE_TUNING_ONLY if name in changed and self.mode == "frozen"]
