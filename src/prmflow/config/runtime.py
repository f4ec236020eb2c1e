"""The settings that shape no result."""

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
    """Starts the server, with any flags of your own. prmflow adds the model, its address, and the plan's flags."""
    startup_seconds: PositiveInt = 900
    """How long a server may take to become healthy."""
    request_seconds: PositiveInt = 1200
    """How long a server may show no progress. A request that waits in a moving queue has not failed."""
    retry_seconds: NonNegative = 600.0
    """How long a request is retried before the stage fails."""
    concurrency: PositiveInt = 128
    """Problems in progress at once."""
    embedded_batch: PositiveInt = 128
    """Rollouts that the embedded engine decodes at once."""
    processes: PositiveInt | None = None
    """Processes that train or score on this machine; null is one per GPU, or one on a CPU."""
    offload: Literal["auto", "none", "optimizer", "all"] = "auto"
    """What ZeRO-3 keeps in the machine's memory and not on the GPUs; `auto` is as little as fits."""
    launcher: Name | None = None
    """Starts training on several nodes: a command that ends in `torchrun` and its flags. `$NAME` is expanded."""
    checkpoint_seconds: NonNegative = 600.0
    """Time between the checkpoints that an interrupted training resumes from."""
    stall_seconds: PositiveInt | None = 3600
    """A stage that gets no work done for this long is stopped; null waits for ever."""
    stage_retries: NonNegativeInt = 1
    """Further tries of a stage that failed, unless for bad input."""
    grader_timeouts: Share = 0.05
    """A stage stops when the grader has timed out on over this share of its solutions, and on over 10."""
    notify: list[Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")]] = []
    """Prefect notification blocks, each as `TYPE/NAME`, that are told of failures and promotions."""
    sandbox: Literal["bubblewrap", "limits_only"] = "bubblewrap"
    """What confines generated code. `limits_only` leaves your files and the network in its reach."""

    @property
    def has_local_server(self) -> bool:
        """Whether a server on this machine samples the policy."""
        hosts = {urlsplit(url).hostname for url in self.urls}
        return bool(hosts & {"localhost", "127.0.0.1", "::1"}) if hosts else self.engine == "vllm"
