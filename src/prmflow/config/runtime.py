"""Run-time settings: where and how fast the work runs, with no effect on results."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from prmflow.config.section import Name, NonNegative, Section, Share
from prmflow.core.errors import without_credentials


def _has_no_credentials(url: str) -> str:
    if without_credentials(url) != url:
        raise ValueError("a URL must not hold a password; name a key's variable in runtime.api_key_variable instead")
    return url


Url = Annotated[str, Field(pattern=r"^https?://"), AfterValidator(_has_no_credentials)]


class Runtime(Section):
    """Where the work runs. No stage goes stale when these change."""

    engine: Literal["embedded", "vllm"] = "embedded"
    """The inference engine that samples the policy when `urls` is empty."""
    urls: list[Url] = []
    """URLs of running OpenAI-compatible servers that serve the policy."""
    api_key_variable: str | None = None
    """Name of the environment variable that holds the API key for `urls`."""
    judge_url: Url | None = None
    """URL of the server that serves the judge at `/v1/chat/completions`."""
    judge_key_variable: str | None = None
    """Name of the environment variable that holds the API key for `judge_url`."""
    judge_requests_per_minute: PositiveInt | None = None
    """Most requests a minute to the judge, retries included; null is no limit."""
    vllm_command: Name = "vllm serve"
    """Command that starts vLLM, with any flags of your own. prmflow adds the model, address and GPU layout."""
    startup_seconds: PositiveInt = 900
    """How long a server may take to become healthy."""
    request_seconds: PositiveInt = 1200
    """How long a server may make no progress. Waiting in a queue that moves does not count."""
    retry_seconds: NonNegative = 600.0
    """How long a request is retried before the stage fails."""
    concurrency: PositiveInt = 128
    """Number of problems processed concurrently."""
    embedded_batch: PositiveInt = 128
    """Number of rollouts that the embedded engine decodes in one batch."""
    processes: PositiveInt | None = None
    """Processes that train or score on this machine; null is one per GPU, or one on a CPU."""
    offload: Literal["auto", "none", "optimizer", "all"] = "auto"
    """What ZeRO-3 offloads from the GPUs to CPU memory; `auto` offloads only what is needed to fit."""
    launcher: Name | None = None
    """Command for multi-node training, ending in `torchrun` and its flags. `$NAME` is expanded."""
    checkpoint_seconds: NonNegative = 600.0
    """Time between the checkpoints that an interrupted training resumes from."""
    stall_seconds: PositiveInt | None = 3600
    """A stage that makes no progress for this long is stopped; null waits forever."""
    stage_retries: NonNegativeInt = 1
    """Number of retries of a failed stage. Bad input is never retried."""
    grader_timeouts: Share = 0.05
    """A stage stops when the grader has timed out on more than this fraction of its solutions, and on over 10."""
    notify: list[Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")]] = []
    """Prefect notification blocks, each as `TYPE/NAME`, to notify of failures and promotions."""
    sandbox: Literal["bubblewrap", "limits_only"] = "bubblewrap"
    """Sandbox for generated code. With `limits_only`, the code can reach your files and the network."""

    @property
    def has_local_server(self) -> bool:
        """Whether a server on this machine samples the policy."""
        hosts = {urlsplit(url).hostname for url in self.urls}
        return bool(hosts & {"localhost", "127.0.0.1", "::1"}) if hosts else self.engine == "vllm"
