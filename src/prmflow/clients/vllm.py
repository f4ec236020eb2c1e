"""Starting a vLLM server, and stopping it when it is no longer needed."""

import asyncio
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from prmflow.config.runtime import Runtime
from prmflow.core.errors import RunError
from prmflow.core.processes import child_environment, command_words, free_port, supervised
from prmflow.core.progress import beat, clock, note
from prmflow.inference.gpus import visible_ids
from prmflow.inference.source import ModelSource
from prmflow.planning.serving import VllmLayout

LOG_LINES = 10
CPU_FLAGS = {
    # vLLM 0.32 crashes when the prompt of a seeded request is split over two batches.
    "chunked-prefill": "--no-enable-chunked-prefill",
    # Each sample recomputes its prompt's last block, and on a CPU a block is 128 tokens by default.
    "block-size": "--block-size=32",
}


def server_command(runtime: Runtime, model: ModelSource) -> list[str]:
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
    words: list[str], runtime: Runtime, session: aiohttp.ClientSession, serving: VllmLayout | None = None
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
    with suppress(aiohttp.ClientError, TimeoutError):
        async with session.get(f"{url}/health", timeout=aiohttp.ClientTimeout(total=5)) as response:
            return response.status == 200
    return False
