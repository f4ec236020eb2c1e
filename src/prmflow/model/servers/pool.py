"""The servers of one model, with routing, retries and failover, and starting vLLM where none is given."""

import asyncio
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp

from prmflow.config.hub import ModelSource
from prmflow.config.params import RuntimeParams
from prmflow.core.concurrency import RequestLimits
from prmflow.core.errors import RunError
from prmflow.core.files import Record, digest
from prmflow.core.processes import child_environment, command_words, free_port, supervised
from prmflow.core.progress import beat, clock, note
from prmflow.hardware.gpus import visible_ids
from prmflow.hardware.layout import VllmLayout
from prmflow.model.servers.endpoint import (
    LONGEST_PAUSE,
    Endpoint,
    ParameterNames,
    RequestError,
    TransientError,
    retried,
    send_request,
)

FAILURES_BEFORE_MOVING = 3
"""Moving a problem to another server loses its prefix cache, so brief failures are retried in place."""
FIRST_CONTACT_SECONDS = 5.0
"""A misspelt URL should not take as long to report as an outage does."""

LOG_LINES = 10
CPU_FLAGS = {
    # vLLM 0.32 crashes when the prompt of a seeded request is split over two batches.
    "chunked-prefill": "--no-enable-chunked-prefill",
    # Each sample recomputes its prompt's last block, and on a CPU a block is 128 tokens by default.
    "block-size": "--block-size=32",
}


class ServerPool:
    def __init__(
        self,
        urls: Sequence[str],
        session: aiohttp.ClientSession,
        model: ModelSource,
        runtime: RuntimeParams,
        keys: ParameterNames,
        limits: RequestLimits | None = None,
    ) -> None:
        self._servers = [Endpoint(url, session, model, runtime, keys) for url in urls]
        self._retry_seconds, self._keys, self._limits = runtime.retry_seconds, keys, limits or RequestLimits()

    @property
    def is_vllm(self) -> bool:
        return any(server.is_vllm for server in self._servers)

    async def connect(self) -> None:
        """One server is enough to start with. The others join when they answer."""

        async def check_all() -> None:
            results = await asyncio.gather(*(each.check() for each in self._servers), return_exceptions=True)
            failed = {server: error for server, error in zip(self._servers, results, strict=True) if error}
            for error in failed.values():
                if not isinstance(error, TransientError):
                    raise error
            if len(failed) == len(self._servers):
                raise failed[self._servers[0]]
            for server, error in failed.items():
                _lose(server, error)

        try:
            await retried(check_all, min(FIRST_CONTACT_SECONDS, self._retry_seconds))
        except TransientError as error:
            raise self._outage(self._servers[0], error) from None

    async def post(self, route: str, body: Record, family: str = "", read: Callable[[Record], Any] = dict) -> Any:
        """Requests with the same `family` (a problem) go to the same server, to hit its prefix cache.

        A reply that `read` rejects with a `TransientError` is requested again.
        """
        failed: list[Endpoint] = []

        async def attempt() -> Any:
            server = self._server_for(family)
            try:
                reply = read(await server.post(route, body, family, self._limits))
            except TransientError as error:
                server.name = None
                failed.append(server)
                if len(failed) >= FAILURES_BEFORE_MOVING or server.is_lost or error.timed_out:
                    _lose(server, error)
                raise
            if server.is_lost:
                server.is_lost = False
                note(f"{server.url} answers again.")
            return reply

        try:
            return await retried(attempt, self._retry_seconds)
        except TransientError as error:
            raise self._outage(failed[-1], error) from None

    def _server_for(self, family: str) -> Endpoint:
        """Uses rendezvous hashing, so that losing a server moves only that server's problems."""
        now = time.monotonic()
        usable = [server for server in self._servers if not server.is_lost or server.next_try <= now] or self._servers
        server = max(usable, key=lambda each: digest(family, each.url)) if len(usable) > 1 else usable[0]
        if server.is_lost:  # One request at a time finds out whether it is back.
            server.next_try = now + LONGEST_PAUSE
        return server

    def _outage(self, server: Endpoint, cause: BaseException) -> RunError:
        return RunError(
            f"{server.url} keeps failing ({cause}). Check the server and {self._keys.urls}, and run again; finished "
            "samples are kept."
        )


def _lose(server: Endpoint, cause: BaseException) -> None:
    if not server.is_lost:
        note(f"{server.url} is failing ({cause}). Its requests go to any other server, or are retried.")
    server.is_lost, server.next_try = True, time.monotonic() + LONGEST_PAUSE


def server_command(runtime: RuntimeParams, model: ModelSource) -> list[str]:
    remedy = "Install vLLM, give the full path of one in another environment, or set runtime.engine to embedded."
    words = command_words(runtime.vllm_command, "runtime.vllm_command", remedy, runtime.workspace)
    # `vllm serve` takes the model as its argument, and the bare API server as a flag.
    if "serve" not in words and "--model" not in words:
        words.append("--model")
    words.insert(words.index("serve" if "serve" in words else "--model") + 1, model.name)
    if not any(map(shutil.which, ("nvidia-smi", "rocm-smi"))):
        words += [flag for option, flag in CPU_FLAGS.items() if option not in runtime.vllm_command.replace("_", "-")]
    return words if model.folder else [*words, "--revision", model.revision]


@asynccontextmanager
async def vllm_server(
    words: list[str], runtime: RuntimeParams, session: aiohttp.ClientSession, serving: VllmLayout | None = None
) -> AsyncIterator[str]:
    """Yields the server's URL once it is healthy."""
    port, started, env = free_port(), time.monotonic(), child_environment()
    if serving:
        words, ids = [*words, *serving.flags], visible_ids()
        env["CUDA_VISIBLE_DEVICES"] = ",".join(ids[device] for device in serving.devices)
    command, url = [*words, "--host", "127.0.0.1", "--port", str(port)], f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile(prefix="prmflow-vllm-", suffix=".log", delete=False) as log,
        supervised(command, cwd=runtime.workspace, env=env, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        note(f"Starting {serving or 'vLLM'}, with its log in {log.name}")

        def failure(what: str) -> RunError:
            return RunError(f"vLLM {what}. Its log is kept in {log.name}, and says:\n{_error_summary(Path(log.name))}")

        while not await _is_healthy(session, url):
            if process.poll() is not None:
                raise failure(f"exited with status {process.returncode}; check runtime.vllm_command")
            if time.monotonic() - started > runtime.startup_seconds:
                raise failure(f"was not healthy after {runtime.startup_seconds} s; raise runtime.startup_seconds")
            beat()
            await asyncio.sleep(0.5)
        note(f"vLLM was healthy after {clock(time.monotonic() - started)}")
        yield url
        if process.poll() is not None:
            raise failure(f"stopped by itself with status {process.returncode}")
    Path(log.name).unlink()


def _error_summary(log: Path) -> str:
    """The log's exception lines, or else its end. The root cause is usually far above the end."""
    text = log.read_text(errors="replace")
    errors = dict.fromkeys(re.findall(r"(?<!`)\b\w+(?:Error|Exception): .*", text))
    return "\n".join(list(errors)[:LOG_LINES] or text.splitlines()[-LOG_LINES:])


async def _is_healthy(session: aiohttp.ClientSession, url: str) -> bool:
    with suppress(RequestError):
        await send_request(session, f"{url}/health", read=str, silence=5)
        return True
    return False
