"""The parameters of what measures a trained model: reranking and search."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from prmflow.config.methods import SEARCHES
from prmflow.config.sampling import Policy
from prmflow.config.section import NonNegative, Section, Share, or_import_path


class Evaluate(Section):
    """How reranking is measured. `auto` is picked on the tuning part of validation, and saved with the model."""

    aggregation: Literal["auto", "last", "min", "product", "mean"] = "auto"
    """How step scores become a solution's score."""
    neutral: Literal["auto", "positive", "negative"] = "auto"
    """How a three-class model's chance of neutral counts in a step's score."""
    threshold: Share | None = None
    """A step that scores under this is an error, and `filtered_vote` drops its solution; null picks it."""
    tuning_share: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """Share of validation used for tuning. The rest is reported, and decides promotion."""
    bf16: bool = False
    """Score in bf16 on a CPU that has it, as a GPU always does. It is faster; scores shift in the second decimal."""


class Search(Section):
    """Live search under the reward model."""

    method: Annotated[str, or_import_path(*SEARCHES, "none")] = "beam"
    """`beam`, `dvts`, `mcts`, `hgs`, `best_of_n`, `none`, or an import path."""
    also: list[Annotated[str, or_import_path(*SEARCHES)]] = []
    """Further methods, measured beside `method` on the same problems."""
    greedy: bool = False
    """Measure greedy decoding too, and each search's gain over it."""
    split: Literal["validation", "test", "extra"] = "test"
    """The split to search on; `extra` is each set in `data/held_out`, and HumanEval."""
    problems: PositiveInt | None = None
    """Most problems of a set to search on; null takes all."""
    beams: PositiveInt = 2
    """Partial solutions that `beam` keeps at each depth, or the trees of `dvts`."""
    candidates: PositiveInt = 4
    """Next steps sampled per node (the bandwidth of `hgs`), or the solutions of `best_of_n`."""
    max_steps: PositiveInt = 8
    """Depth limit."""
    iterations: PositiveInt = 32
    """Most moves of `hgs`: sampling a step, taking a neutral one, or backing up."""
    walks: PositiveInt = 4
    """Walks of `mcts` from the root to an end."""
    budget: PositiveInt | None = None
    """Generated tokens per problem after which no new request is sent; null is no limit."""
    aggregation: Literal["last", "min", "product", "mean"] = "last"
    """How step scores rank a partial solution."""
    exploration: NonNegative = 0.5
    """Weight of exploration in `mcts`."""
    accept: Share = 0.5
    """In `hgs`, a step that is no error and scores under this is neutral."""
    temperature: NonNegative | None = None
    """In place of `policy.temperature`; null keeps that."""
    expression_temperature: NonNegative | None = None
    """In place of `policy.expression_temperature`; null keeps that."""
    options: dict[str, Any] = {}
    """Free settings for a search of your own."""

    @property
    def methods(self) -> list[str]:
        return [] if self.method == "none" else list(dict.fromkeys([self.method, *self.also]))

    def applied_to(self, policy: Policy) -> Policy:
        """The policy at the temperatures of a search."""
        temperatures = self.model_dump(include={"temperature", "expression_temperature"}, exclude_none=True)
        return policy.model_copy(update=temperatures)
