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
    """Candidate layers for the features, as fractions of the model's depth. The deepest sets the cost."""
    question: Name | None = None
    """Asked after each sentence, for a head on averaged features; null fits the head on each token of the steps."""


class TrainParams(Section):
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


class EvaluateParams(Section):
    """How reranking is measured. `auto` values are chosen on validation's tuning part, and saved with the model."""

    aggregation: Literal["auto", "last", "min", "product", "mean"] = "auto"
    """How step scores become a solution's score. `auto` chooses between `min` and `product`."""
    neutral: Literal["auto", "positive", "negative"] = "auto"
    """Whether a three-class model's probability of neutral counts as positive or negative in a step's score."""
    threshold: Share | None = None
    """A step that scores below this is an error, and `filtered_vote` drops its solution; null calibrates it."""
    tuning_share: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """Fraction of validation used for calibration. The rest is reported, and decides promotion."""
    slices: list[Name] = []
    """Columns of the data, such as `[topic, level]`. The metrics and the report give the results for each value."""
    perturbed_problems: NonNegativeInt = 50
    """Maximum problems per held-out set on which to try to fool the model, with ten perturbed solutions each."""
    bf16: bool = False
    """Score in bf16 on CPUs that support it, as GPUs always do. Faster, but scores shift in the second decimal."""


class SearchParams(Section):
    """Test-time search guided by the reward model."""

    method: Annotated[str, or_import_path(*SEARCHES, "none")] = "beam"
    """`beam`, `dvts`, `mcts`, `hgs`, `best_of_n`, `none`, or an import path."""
    also: list[Annotated[str, or_import_path(*SEARCHES)]] = []
    """Further methods, measured beside `method` on the same problems."""
    greedy: bool = False
    """Measure greedy decoding too, and each search's gain over it."""
    split: Literal["validation", "test", "extra"] = "test"
    """The split to search on; `extra` is each set in `data/held_out`, and HumanEval."""
    problems: PositiveInt | None = None
    """Maximum number of problems to search per set; null uses all."""
    beams: PositiveInt = 2
    """Partial solutions that `beam` keeps at each depth, or the trees of `dvts`."""
    candidates: PositiveInt = 4
    """Next steps sampled per node (the bandwidth of `hgs`), or the solutions of `best_of_n`."""
    max_steps: PositiveInt = 8
    """Maximum search depth, in steps."""
    iterations: PositiveInt = 32
    """Maximum moves of `hgs`. A move samples a step, falls back on a neutral one, or backtracks."""
    walks: PositiveInt = 4
    """Number of `mcts` simulations, each from the root to the end of a solution."""
    budget: PositiveInt | None = None
    """Token budget per problem: no new request is sent once it is spent; null is no limit."""
    aggregation: Literal["auto", "last", "min", "product", "mean"] = "auto"
    """How step scores are combined to rank a partial solution; `auto` is the model's own way."""
    accept: Share = 0.5
    """In `hgs`: a step that is not an error but scores below this counts as neutral."""
    temperature: NonNegative | None = None
    """Overrides `policy.temperature` during search; null keeps it."""
    expression_temperature: NonNegative | None = None
    """Overrides `policy.expression_temperature` during search; null keeps it."""
    options: dict[str, Any] = {}
    """Parameters for a custom search."""

    @property
    def methods(self) -> list[str]:
        return [] if self.method == "none" else list(dict.fromkeys([self.method, *self.also]))

    def applied_to(self, policy: PolicyParams) -> PolicyParams:
        """The policy's parameters with this section's temperature overrides."""
        temperatures = self.model_dump(include={"temperature", "expression_temperature"}, exclude_none=True)
        return policy.model_copy(update=temperatures)
