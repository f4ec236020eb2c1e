"""The schema of params.yaml. A field's docstring is its comment in a new params.yaml, and its row in the docs."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from prmflow.config.data_stages import AnnotateParams, CodeParams, GenerateParams, PolicyParams, PrepareParams
from prmflow.config.model_stages import EvaluateParams, SearchParams, TrainParams
from prmflow.config.plugins import DOMAINS
from prmflow.config.section import Name, NonNegative, Section, Share, or_import_path
from prmflow.core.errors import without_credentials

MORE_VALIDATION = (
    "Raise prepare.limit.validation, add problems, or raise both prepare.validation_share and prepare.split_revision."
)
"""The remedy when there are fewer than `min_problems`."""


class Guards(Section):
    labels: Name | None = None
    """Step-label file for both F1 guards; null uses validation's imported labels, if enough."""
    min_f1: Share | None = None
    """Least first-error F1 for promotion; null allows any."""
    max_f1_drop: Share | None = 0.05
    """Largest drop from the champion's first-error F1; null allows any."""
    max_latency_ms: PositiveFloat | None = None
    """Longest median time to score a solution, on the promoting machine; null allows any."""
    gaming: bool = True
    """Refuse a model that a perturbation measurably fools. Turn off if it will never be a reward."""
    max_fooled: Share | None = None
    """Largest share of problems where one kind of perturbed solution outranks a right one; null allows any."""
    slices: list[Name] = []
    """Data columns. A challenger measurably worse than the champion on any value is refused."""


class RegistryParams(Section):
    """Registration, and the gate for promotion to `champion`."""

    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "prm"
    """Names the registered model and the MLflow experiment."""
    approval: Literal["automatic", "manual"] = "automatic"
    """`automatic`, or `manual`: a passing model stays `challenger` until `prmflow models promote`."""
    metric: Literal["ranking", "weighted_vote", "best_of_n", "filtered_vote", "f1", "step_auc", "outcome_auc"] = (
        "ranking"
    )
    """What the gate compares. Without evidence for it, a metric on step labels or outcomes stands in."""
    margin: Annotated[float, Field(gt=-1, lt=1)] = 0.0
    """The lead must significantly exceed this fraction. A negative margin asks only for "no worse"."""
    min_problems: Annotated[int, Field(ge=2)] = 30
    """Fewest validation problems for a decision, with right and wrong samples, step labels or outcomes."""
    copy_data: bool = False
    """Upload the data files and the report's examples with each version, for all registry readers to see."""
    guards: Guards = Guards()

    @property
    def judges_steps(self) -> bool:
        """Whether step labels or logs decide, and not samples."""
        return self.metric in ("f1", "step_auc", "outcome_auc")


def _has_no_credentials(url: str) -> str:
    if without_credentials(url) != url:
        raise ValueError("a URL must not hold a password; name a key's variable in runtime.api_key_variable instead")
    return url


Url = Annotated[str, Field(pattern=r"^https?://"), AfterValidator(_has_no_credentials)]


class RuntimeParams(Section):
    """Where the work runs. No stage goes stale when these change."""

    engine: Literal["embedded", "vllm"] = "embedded"
    """Whether `embedded` or `vllm` samples the policy when `urls` is empty."""
    urls: list[Url] = []
    """Running OpenAI-compatible servers of the policy."""
    api_key_variable: str | None = None
    """Environment variable with the API key for `urls`."""
    judge_url: Url | None = None
    """Serves the judge at `/v1/chat/completions`."""
    judge_key_variable: str | None = None
    """Environment variable with the API key for `judge_url`."""
    judge_requests_per_minute: PositiveInt | None = None
    """The judge's rate limit, retries included; null is unlimited."""
    vllm_command: Name = "vllm serve"
    """Starts vLLM, with your own flags. prmflow adds the model, address and GPU layout."""
    startup_seconds: PositiveInt = 900
    """How long a server may take to become healthy."""
    request_seconds: PositiveInt = 1200
    """How long a server may make no progress. Time in a moving queue does not count."""
    retry_seconds: NonNegative = 600.0
    """How long a request is retried before the stage fails."""
    concurrency: PositiveInt = 128
    """Problems processed at once."""
    embedded_batch: PositiveInt = 128
    """Rollouts per batch of the embedded engine."""
    processes: PositiveInt | None = None
    """Local processes that train or score; null is one per GPU, or one on a CPU."""
    offload: Literal["auto", "none", "optimizer", "all"] = "auto"
    """What ZeRO-3 offloads to CPU memory; `auto` is the least that fits."""
    launcher: Name | None = None
    """Command for multi-node training, ending in `torchrun` and its flags. `$NAME` is expanded."""
    checkpoint_seconds: NonNegative = 600.0
    """Time between checkpoints, from which interrupted training resumes."""
    stall_seconds: PositiveInt | None = 3600
    """Stops a stage after this long without progress; null waits forever."""
    stage_retries: NonNegativeInt = 1
    """Retries of a failed stage. Bad input gets none."""
    grader_timeouts: Share = 0.05
    """A stage stops once grading times out on over this fraction of its solutions, and over 10."""
    notify: list[Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")]] = []
    """Prefect notification blocks, as `TYPE/NAME`, told of failures and promotions."""
    sandbox: Literal["bubblewrap", "limits_only"] = "bubblewrap"
    """Generated code runs in `bubblewrap`, or with `limits_only` can reach your files and the network."""

    @property
    def has_local_server(self) -> bool:
        """Whether a server on this machine samples the policy."""
        hosts = {urlsplit(url).hostname for url in self.urls}
        return bool(hosts & {"localhost", "127.0.0.1", "::1"}) if hosts else self.engine == "vllm"


class Algorithms(Section):
    """The version of each stage's code, since DVC cannot see an upgrade. `prmflow run` keeps these current."""

    prepare: int = 7
    generate: int = 3
    annotate: int = 3
    train: int = 1
    evaluate: int = 7
    search: int = 4


class Params(Section):
    format: Literal[1] = 1
    """Format version of this file."""
    domain: Annotated[str, or_import_path(*DOMAINS)] = "math"
    """How problems are prompted and graded: `math`, `code`, or an import path."""
    code: CodeParams = CodeParams()
    prepare: PrepareParams = PrepareParams()
    policy: PolicyParams = PolicyParams()
    generate: GenerateParams = GenerateParams()
    annotate: AnnotateParams = AnnotateParams()
    train: TrainParams = TrainParams()
    evaluate: EvaluateParams = EvaluateParams()
    search: SearchParams = SearchParams()
    registry: RegistryParams = RegistryParams()
    runtime: RuntimeParams = RuntimeParams()
    algorithms: Algorithms = Algorithms()
