"""The parameters of the evaluate and search stages."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from prmflow.config.methods import SEARCHES
from prmflow.config.sampling import Policy
from prmflow.config.section import Name, NonNegative, Section, Share, or_import_path


class Evaluate(Section):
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


class Search(Section):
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
    exploration: NonNegative = 0.5
    """Weight of exploration in `mcts`."""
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

    def applied_to(self, policy: Policy) -> Policy:
        """The policy's parameters with this section's temperature overrides."""
        temperatures = self.model_dump(include={"temperature", "expression_temperature"}, exclude_none=True)
        return policy.model_copy(update=temperatures)
