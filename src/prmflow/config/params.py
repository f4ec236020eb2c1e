"""The schema of params.yaml. A field's docstring is its comment in a new params.yaml, and its row in the docs."""

from typing import Annotated, Literal

from prmflow.config.annotation import Annotate
from prmflow.config.code import Code
from prmflow.config.evaluation import Evaluate, Search
from prmflow.config.preparation import Prepare
from prmflow.config.registry import Registry
from prmflow.config.runtime import Runtime
from prmflow.config.sampling import Generate, Policy
from prmflow.config.section import Section, or_import_path
from prmflow.config.training import Train


class Algorithms(Section):
    """The version of each stage's code, since DVC cannot see an upgrade. `prmflow run` keeps these current."""

    prepare: int = 4
    generate: int = 2
    annotate: int = 2
    train: int = 1
    evaluate: int = 3
    search: int = 2


class Params(Section):
    format: Literal[1] = 1
    """Format version of this file."""
    domain: Annotated[str, or_import_path("math", "code")] = "math"
    """How problems are prompted and graded: `math`, `code`, or an import path."""
    code: Code = Code()
    prepare: Prepare = Prepare()
    policy: Policy = Policy()
    generate: Generate = Generate()
    annotate: Annotate = Annotate()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    search: Search = Search()
    registry: Registry = Registry()
    runtime: Runtime = Runtime()
    algorithms: Algorithms = Algorithms()

    @property
    def has_own_labels(self) -> bool:
        return self.generate.logged.train or self.generate.samples.train > 0 or self.annotate.method == "mutation"

    @property
    def needs_policy(self) -> bool:
        logged = self.generate.logged
        draws = any(count and not getattr(logged, split) for split, count in self.generate.samples if split != "extra")
        return draws or bool(self.search.methods) or (self.has_own_labels and self.annotate.needs_rollouts)

    def for_search(self) -> "Params":
        """With the policy as a search samples it."""
        return self.with_policy(
            **self.search.model_dump(include={"temperature", "expression_temperature"}, exclude_none=True)
        )

    def greedy(self) -> "Params":
        return self.with_policy(temperature=0.0, expression_temperature=0.0)

    def with_policy(self, **changes: object) -> "Params":
        return self.model_copy(update={"policy": self.policy.model_copy(update=changes)})
