"""The real policy of the benchmarks, its vLLM server, and its problems."""

import argparse
import asyncio
import os
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import aiohttp
from public import public_file

from prmflow.config.data_stages import PrepareParams
from prmflow.config.hub import policy_source
from prmflow.config.params import Params, RuntimeParams
from prmflow.core.completions import Policy
from prmflow.core.problem import Problem
from prmflow.core.tree import Tree
from prmflow.data.collection import read_sources
from prmflow.data.sources import read_file
from prmflow.domains.math.problems import MathDomain
from prmflow.model.servers.pool import server_command, vllm_server
from prmflow.sampling.sampler import sampled_tree

PARAMS = Params.model_validate({"policy": {"max_tokens": 96}})
WARM_UP = Problem("What is 2 + 3?", "5")


def mawps(count: int) -> list[Problem]:
    files = [public_file(f"mawps/{name}.jsonl") for name in ("addsub", "multiarith", "singleeq", "singleop")]
    problems = read_sources(map(read_file, files), PrepareParams(), MathDomain(), "MAWPS").problems
    random.Random(0).shuffle(problems)
    return problems[:count]


def add_server_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"A running vLLM server that offers {PARAMS.policy.model}.")
    command = os.environ.get("PRMFLOW_TEST_VLLM", RuntimeParams().vllm_command)
    parser.add_argument("--vllm-command", default=command, help="Starts one, as runtime.vllm_command does.")


@asynccontextmanager
async def served(arguments: argparse.Namespace) -> AsyncIterator[Params]:
    """The parameters under which the policy is one vLLM server."""
    if arguments.url:
        yield PARAMS.model_copy(update={"runtime": RuntimeParams(urls=[arguments.url])})
        return
    runtime = RuntimeParams(vllm_command=arguments.vllm_command)
    command = server_command(runtime, policy_source(PARAMS.policy))
    async with aiohttp.ClientSession() as session, vllm_server(command, runtime, session) as url:
        yield PARAMS.model_copy(update={"runtime": RuntimeParams(urls=[url])})


async def sampled_trees(problems: Sequence[Problem], policy: Policy, samples: int) -> list[Tree]:
    return await asyncio.gather(*(sampled_tree(problem, policy, samples) for problem in problems))
