"""The schema of params.yaml. A field's docstring is its comment in a new params.yaml, and its row in the docs."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from prmflow.config.annotation import Annotate
from prmflow.config.code import Code
from prmflow.config.evaluation import Evaluate, Registry, Search
from prmflow.config.preparation import Prepare
from prmflow.config.sampling import Generate, Policy
from prmflow.config.section import Name, Section, or_import_path
from prmflow.config.training import Train

Url = Annotated[str, Field(pattern=r"^https?://")]


class Runtime(Section):
    """Where the work runs. No stage goes stale when these change."""

    engine: Literal["embedded", "vllm"] = "embedded"
    """What samples the policy when `urls` is empty."""
    urls: list[Url] = []
    """Running servers that offer the policy."""
    api_key_variable: str | None = None
    """Name of the environment variable that holds those servers' key."""
    judge_url: Url | None = None
    """The server that offers the judge at `/v1/chat/completions`."""
    judge_key_variable: str | None = None
    """Name of the environment variable that holds that server's key."""
    vllm_command: Name = "vllm serve"
    """Starts the server, with any flags of your own. prmflow adds the model, revision, host and port."""
    startup_seconds: PositiveInt = 900
    """How long a server may take to become healthy."""
    concurrency: PositiveInt = 128
    """Problems in progress at once."""
    embedded_batch: PositiveInt = 128
    """Rollouts that the embedded engine decodes at once."""
    processes: PositiveInt | None = None
    """Training processes; null is one per GPU, or one on a CPU."""
    sandbox: Literal["bubblewrap", "limits_only"] = "bubblewrap"
    """What confines generated code. `limits_only` leaves your files and the network in its reach."""


class Algorithms(Section):
    """The version of each stage's code, since DVC cannot see an upgrade. `prmflow run` keeps these current."""

    prepare: int = 1
    generate: int = 1
    annotate: int = 1
    train: int = 1
    evaluate: int = 1
    search: int = 1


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

    def for_search(self) -> "Params":
        """With the policy as a search samples it."""
        return self.with_policy(
            **self.search.model_dump(include={"temperature", "expression_temperature"}, exclude_none=True)
        )

    def with_policy(self, **changes: object) -> "Params":
        return self.model_copy(update={"policy": self.policy.model_copy(update=changes)})
