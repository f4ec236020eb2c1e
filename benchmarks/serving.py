"""Candidates a second: `prmflow serve` against vLLM's pooling server, on the same model and the same tokens.

A request has 16 candidates for a GSM8K problem: whole solutions, or ones that share all but their last step. No
problem is asked twice. vLLM is sent token ids, so only prmflow's time includes tokenising. The two run one after the
other. `ratio` is the lowest of the four comparisons.
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice

import aiohttp
import harness
from public import public_file
from rereading import add_model_option, reward_model
from scipy.special import expit
from transformers import AutoTokenizer

from prmflow.config.hub import ModelSource
from prmflow.config.params import RuntimeParams
from prmflow.core.concurrency import for_each
from prmflow.core.files import Record
from prmflow.core.processes import free_port
from prmflow.core.steps import CALCULATOR_NOTE
from prmflow.data.sources import read_file
from prmflow.model.encoder import Encoder
from prmflow.model.scores import ScoringConfig
from prmflow.model.servers.pool import server_command, vllm_server
from prmflow.model.servers.vllm_backend import POOLING

CANDIDATES = 16
REQUESTS_BY_CLIENTS = {1: 8, 32: 32}

Request = tuple[str, list[list[str]]]
Ask = Callable[[Request], Awaitable[list[float]]]
"""Gives the score of each candidate's last step."""


def workloads() -> dict[str, tuple[int, list[Request]]]:
    """Each has its number of clients. The candidates are worked solutions and steps of other problems."""
    rows, rng = [row.fields for row in read_file(public_file("gsm8k/test.jsonl"))], random.Random(0)
    worked = [(row["question"], CALCULATOR_NOTE.sub("", row["answer"]).splitlines()[:-1]) for row in rows]
    problems = iter(worked)

    def requests(kind: str) -> Iterator[Request]:
        for question, own in problems:
            others = [steps for _, steps in rng.sample(worked, CANDIDATES)]
            yield question, others if kind == "whole" else [[*own[:-1], steps[-1]] for steps in others]

    return {"warm_up": (2, list(islice(requests("whole"), 2)))} | {
        f"{kind}_{clients}": (clients, list(islice(requests(kind), count)))
        for kind in ("whole", "shared")
        for clients, count in REQUESTS_BY_CLIENTS.items()
    }


@asynccontextmanager
async def prmflow_server(source: ModelSource, session: aiohttp.ClientSession) -> AsyncIterator[Ask]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = ["-m", "prmflow", "serve", "--model", source.name, "--port", str(port), "--precision", precision()]

    async def ask(request: Request) -> list[float]:
        async with session.post(f"{url}/v1/rerank", json={"problem": request[0], "candidates": request[1]}) as reply:
            return [
                each["scores"][-1] for each in sorted((await reply.json())["ranking"], key=lambda own: own["index"])
            ]

    with subprocess.Popen([sys.executable, *command]) as process:
        try:
            while process.poll() is None:
                with suppress(aiohttp.ClientError):
                    await session.get(f"{url}/health")
                    break
                await asyncio.sleep(0.5)
            yield ask
        finally:
            process.terminate()


@asynccontextmanager
async def pooling_server(command: str, source: ModelSource, session: aiohttp.ClientSession) -> AsyncIterator[Ask]:
    runtime, encoder = RuntimeParams(vllm_command=command), Encoder(source.load(AutoTokenizer), ScoringConfig())
    tokens = {
        question: [encoder.encode(question, steps)[0].tokens for steps in candidates]
        for _, requests in workloads().values()
        for question, candidates in requests
    }

    async def ask(request: Request) -> list[float]:
        body = {"input": tokens[request[0]], "task": "token_classify", "use_activation": False}
        async with session.post(f"{url}/pooling", json=body) as reply:
            return [float(expit(each["data"][-1][0])) for each in (await reply.json())["data"]]

    async with vllm_server(server_command(runtime, source) + POOLING, runtime, session) as url:
        yield ask


def precision() -> str:
    return "fp32" if harness.precision().itemsize == 4 else "bf16"


async def timed_run(title: str, ask: Ask) -> dict[str, tuple[float, list[float]]]:
    results = {}
    for name, (clients, requests) in workloads().items():
        scores = list[float]()

        async def one(request: Request) -> list[float]:
            return await ask(request)

        with harness.timed(f"{title} on {name}") as timing:
            await for_each(requests, one, scores.extend, clients)
        results[name] = len(scores) / timing.seconds, scores
    del results["warm_up"]
    return results


async def compare(arguments: argparse.Namespace) -> Record:
    sides = {}
    with reward_model(arguments.model) as source:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            for name, server in (
                ("prmflow", prmflow_server),
                ("vllm", partial(pooling_server, arguments.vllm_command)),
            ):
                async with server(source, session) as ask:
                    sides[name] = await timed_run(name, ask)
    figures: Record = {}
    for name, (ours, scores) in sides["prmflow"].items():
        theirs, expected = sides["vllm"][name]
        gap = max(abs(a - b) for a, b in zip(scores, expected, strict=True))
        harness.require(gap <= harness.tolerance(), f"Two scores of one step differ by {gap}")
        figures[name] = {"prmflow": ours, "vllm": theirs, "largest_difference": gap, "ratio": ours / theirs}
    return figures | {"ratio": min(each["ratio"] for each in figures.values())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_option(parser)
    # The tests' command turns off vLLM's compiler, to start sooner. Here it has its defaults.
    default = os.environ.get("PRMFLOW_TEST_VLLM", RuntimeParams().vllm_command).replace(" --enforce-eager", "")
    parser.add_argument("--vllm-command", default=default, help="Starts vLLM, as runtime.vllm_command does.")
    harness.run(parser, lambda arguments: asyncio.run(compare(arguments)))
