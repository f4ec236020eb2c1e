"""What computes a served model's scores: transformers in this process, or a vLLM server of its own."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import aiohttp
import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

from prmflow.clients.endpoint import Keys
from prmflow.clients.pool import ServerPool
from prmflow.clients.vllm import server_command, vllm_server
from prmflow.config.runtime import Runtime
from prmflow.core.errors import InputError
from prmflow.inference.hardware import compute, device
from prmflow.inference.source import ModelSource
from prmflow.reward.encoder import Encoded, Encoder, Layout
from prmflow.reward.loading import load_network
from prmflow.reward.network import Network, to_probabilities
from prmflow.reward.pooling import at_steps
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import SCORING_FILE, ScoringConfig, StepProbabilities

POOLING = ["--runner", "pooling", "--pooler-config.task", "token_classify"]
# The next champion's server starts beside the last one's, so each may take under half of the GPU.
GPU_SHARE = ["--gpu-memory-utilization", "0.4"]


class Backend(Protocol):
    scoring: ScoringConfig
    layout: Layout
    context: int | None

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]: ...


OpenBackend = Callable[[str], AbstractAsyncContextManager[Backend]]


class _Embedded:
    def __init__(self, network: Network) -> None:
        self._network, self.scoring, self.layout = network, network.scoring, network.layout
        self.context = _context(network.module.config)

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        return await compute(lambda: self._network.probabilities(solutions))


@dataclass
class _Vllm:
    name: str
    pool: ServerPool
    scoring: ScoringConfig
    layout: Layout
    context: int | None

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        return await asyncio.gather(*(self._solution(*each) for each in solutions))

    async def _solution(self, question: str, steps: Sequence[str]) -> StepProbabilities:
        sequences = await asyncio.to_thread(self.layout.encode, question, steps)
        logits = await asyncio.gather(*map(self._logits, sequences))
        return to_probabilities(torch.cat(logits) if logits else torch.zeros(0, 1), sequences, len(steps), self.name)

    async def _logits(self, sequence: Encoded) -> torch.Tensor:
        body = {"input": sequence.tokens, "task": "token_classify", "use_activation": False}
        [answer] = (await self.pool.post("/pooling", body))["data"]
        # JSON has no NaN, so a server may write null, which NumPy reads as that.
        return at_steps(sequence, torch.from_numpy(np.array(answer["data"], np.float32)))


@asynccontextmanager
async def embedded(
    layout: str | None, step_tag: str | None, precision: str | None, model: str
) -> AsyncIterator[Backend]:
    # On the scoring thread, so requests wait meanwhile: loading changes torch's default dtype for the whole process.
    source = ModelSource(model, "main", "--model")
    yield _Embedded(await compute(lambda: load_network(source, layout, step_tag, precision=precision)))


@asynccontextmanager
async def on_vllm(runtime: Runtime, model: str) -> AsyncIterator[Backend]:
    source = ModelSource(model, "main", "--model")
    if (scoring_file := source.file(SCORING_FILE)) is None:
        raise InputError(f"prmflow did not train {model}, so it cannot run on vLLM here. Leave out --engine.")
    scoring, command = ScoringConfig.load(Path(scoring_file).parent), server_command(runtime.vllm_command, source)
    needs_share = device().type == "cuda" and GPU_SHARE[0] not in runtime.vllm_command
    command += POOLING + GPU_SHARE * needs_share
    async with aiohttp.ClientSession() as session, vllm_server(command, runtime.startup_seconds, session) as url:
        pool = ServerPool(session, source, Runtime(retry_seconds=5), Keys("runtime.vllm_command"))
        await pool.connect([url])
        yield _Vllm(
            model, pool, scoring, Encoder(source.load(AutoTokenizer), scoring), _context(source.load(AutoConfig))
        )


def _context(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)
