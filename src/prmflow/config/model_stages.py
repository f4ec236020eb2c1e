"""The parameters of the stages that make and measure a model: train, evaluate and search."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from prmflow.config.data_stages import PolicyParams
from prmflow.config.plugins import OBJECTIVES, SEARCHES
from prmflow.config.section import PIN, Name, NonNegative, Section, Share, or_import_path
from prmflow.core.tree import REVIEW

FINE_TUNING_ONLY = (
    *("epochs", "batch_size", "learning_rate", "head_learning_rate", "warmup", "weight_decay", "max_grad_norm"),
    *("lora_rank", "lora_alpha", "tune_epochs", "tune_learning_rate", "micro_batch_tokens"),
    *("gradient_checkpointing", "zero_stage"),
)
REVIEW_WEIGHT = 8.0
"""Reviews are few, and are aimed at what the model gets wrong."""


class Frozen(Section):
    depths: Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1)] = [0.5, 0.6, 0.7]
    """Candidate feature layers, as fractions of the model's depth. The deepest sets the cost."""
    question: Name | None = None
    """Asked after each sentence, for a head on averaged features; null fits it on each step token."""


class TrainParams(Section):
    """The reward model and its training."""

    mode: Literal["fine_tune", "frozen"] = "fine_tune"
    """`fine_tune` trains the backbone with DeepSpeed; `frozen`, for CPUs, fits a linear head on its cached features."""
    backbone: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """Hub name or folder to start from, or for a warm start a version, like models:/prm@champion."""
    revision: Name = "main"
    """Its Hub branch, tag or commit."""
    parent: Annotated[str, Field(pattern=f"^{PIN}$")] | None = None
    """The version that a registered backbone stands for. `prmflow run` keeps it current."""
    view: Literal["full", "math", "last_expression", "next_thought"] = "full"
    """Which part of the steps the model sees."""
    loss: Annotated[str, or_import_path(*OBJECTIVES)] = "soft"
    """The objective: chain, soft, hard, visit_weighted, pairwise, three_class, outcome, or an import path."""
    neutral: Literal["positive", "negative"] = "positive"
    """Neutral is `positive` or `negative`: in labels if the loss lacks that class, in scores until calibration."""
    pair_gap: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """With `pairwise`: sibling steps pair up if their values differ by more than this."""
    pair_target: Literal["hard", "soft"] = "hard"
    """With `pairwise`: prefer the better step with probability 1 (`hard`) or (1 + p - q) / 2 (`soft`)."""
    stop_at_first_error: bool = False
    """Drop the labels after a wrong step. Unnecessary with `chain`."""
    min_visits: PositiveInt = 1
    """Drop labels that rest on fewer rollouts. A step seen once has only an outcome label."""
    source_weights: dict[str, NonNegative] = {}
    """Label weights by source, like `{judge: 0.5}`. By default a review weighs 8, others 1."""
    epochs: PositiveInt = 2
    """Passes over the labels."""
    batch_size: PositiveInt = 2
    """Problems per optimizer step, over all processes."""
    learning_rate: PositiveFloat = 5e-5
    """The backbone's peak learning rate."""
    head_learning_rate: PositiveFloat = 1e-3
    """The new head's peak learning rate."""
    warmup: Share = 0.1
    """Fraction of optimizer steps before the learning rate decays linearly."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegative = 1.0
    """Gradient clipping; 0 turns it off."""
    lora_rank: PositiveInt | None = None
    """Rank of LoRA adapters, merged on export; null trains all weights."""
    lora_alpha: PositiveInt = 32
    """LoRA's update is scaled by `lora_alpha / lora_rank`."""
    tune_epochs: NonNegativeInt = 0
    """Epochs of supervised fine-tuning (SFT) on reference solutions, before the labels."""
    tune_learning_rate: PositiveFloat = 2e-5
    """SFT's peak learning rate."""
    max_length: PositiveInt = 1024
    """Most tokens of a question and its steps. Labels past it or the context are dropped and counted."""
    micro_batch_tokens: PositiveInt = 1024
    """Tokens per forward pass; gradients accumulate over the batch."""
    gradient_checkpointing: bool = False
    """Recompute activations to save memory."""
    zero_stage: Literal["auto", 0, 1, 2, 3] = 0
    """DeepSpeed's ZeRO stage; `auto` is the fastest that fits the GPUs."""
    precision: Literal["auto", "bf16", "fp32", "int8"] = "auto"
    """`auto` is `int8` for a frozen backbone on x86 without AMX; otherwise `bf16` where supported, or `fp32`."""
    seed: NonNegativeInt = 0
    """Seeds problem order and dropout, or a frozen backbone's cross-validation folds."""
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


class EvaluateParams(Section):
    """How reranking is measured. `auto` values are chosen on validation's tuning part, and saved with the model."""

    aggregation: Literal["auto", "last", "min", "product", "mean"] = "auto"
    """How step scores become a solution's. `auto` chooses `min` or `product`."""
    neutral: Literal["auto", "positive", "negative"] = "auto"
    """How a three-class model's probability of neutral counts in a step's score."""
    threshold: Share | None = None
    """A step scoring below this is an error, and `filtered_vote` drops its solution; null calibrates it."""
    tuning_share: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """Fraction of validation for calibration. The rest is reported, and decides promotion."""
    slices: list[Name] = []
    """Data columns, like `[topic, level]`. Metrics and report give results for each value."""
    perturbed_problems: NonNegativeInt = 50
    """Most problems per held-out set on which ten perturbed solutions try to fool the model."""
    bf16: bool = False
    """Score in bf16 on CPUs that support it, as GPUs always do. Faster, but scores shift in the second decimal."""


class SearchParams(Section):
    """Test-time search guided by the reward model."""

    method: Annotated[str, or_import_path(*SEARCHES, "none")] = "beam"
    """`beam`, `dvts`, `mcts`, `hgs`, `best_of_n`, `none`, or an import path."""
    also: list[Annotated[str, or_import_path(*SEARCHES)]] = []
    """Further methods, measured on the same problems."""
    greedy: bool = False
    """Also measure greedy decoding, and each search's gain over it."""
    split: Literal["validation", "test", "extra"] = "test"
    """Search on `validation`, `test` or `extra`: each set in `data/held_out`, and HumanEval."""
    problems: PositiveInt | None = None
    """Most problems per set; null uses all."""
    beams: PositiveInt = 2
    """Partial solutions that `beam` keeps at each depth, or the trees of `dvts`."""
    candidates: PositiveInt = 4
    """Next steps sampled per node (the bandwidth of `hgs`), or the solutions of `best_of_n`."""
    max_steps: PositiveInt = 8
    """Greatest depth, in steps."""
    iterations: PositiveInt = 32
    """Most `hgs` moves. Each samples a step, falls back on a neutral one, or backtracks."""
    walks: PositiveInt = 4
    """`mcts` simulations, each from the root to a solution's end."""
    budget: PositiveInt | None = None
    """Tokens per problem, after which no new request is sent; null is unlimited."""
    aggregation: Literal["auto", "last", "min", "product", "mean"] = "auto"
    """How step scores rank a partial solution; `auto` is the model's own way."""
    accept: Share = 0.5
    """In `hgs`: a step that is no error but scores below this is neutral."""
    temperature: NonNegative | None = None
    """Overrides `policy.temperature`; null keeps it."""
    expression_temperature: NonNegative | None = None
    """Overrides `policy.expression_temperature`; null keeps it."""
    options: dict[str, Any] = {}
    """A custom search's parameters."""

    @property
    def methods(self) -> list[str]:
        return [] if self.method == "none" else list(dict.fromkeys([self.method, *self.also]))

    def applied_to(self, policy: PolicyParams) -> PolicyParams:
        """The policy's parameters with this section's temperature overrides."""
        temperatures = self.model_dump(include={"temperature", "expression_temperature"}, exclude_none=True)
        return policy.model_copy(update=temperatures)
