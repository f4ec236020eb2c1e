"""The backend that scores with vLLM's pooling runner, in a server that it starts."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

from prmflow.clients.endpoint import ParameterNames
from prmflow.clients.pool import ServerPool
from prmflow.clients.vllm import server_command, vllm_server
from prmflow.config.runtime import Runtime
from prmflow.core.errors import InputError
from prmflow.inference.hardware import device
from prmflow.inference.source import ModelSource
from prmflow.reward.encoder import Encoded, Encoder, Layout
from prmflow.reward.network import context_of, encode_solution, to_probabilities
from prmflow.reward.pooling import at_steps
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import SCORING_FILE, ScoringConfig, StepProbabilities

POOLING = ["--runner", "pooling", "--pooler-config.task", "token_classify"]
# A new champion's server starts while the old one still runs, so each gets under half of the GPU.
GPU_SHARE = ["--gpu-memory-utilization", "0.4"]


@dataclass(frozen=True)
class VllmBackend:
    name: str
    pool: ServerPool
    scoring: ScoringConfig
    layout: Layout
    context: int | None
    stops_at_context: bool = False

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        return await asyncio.gather(*map(self._solution, solutions))

    async def _solution(self, solution: Solution) -> StepProbabilities:
        sequences, steps = await asyncio.to_thread(
            encode_solution, self.layout, solution, self.context, self.stops_at_context
        )
        each = await asyncio.gather(*map(self._logits, sequences))
        logits = torch.cat(each) if each else torch.zeros(0, 1)
        return to_probabilities(logits, sequences, steps, self.scoring, self.name)

    async def _logits(self, sequence: Encoded) -> torch.Tensor:
        body = {"input": sequence.tokens, "task": "token_classify", "use_activation": False}
        [answer] = (await self.pool.post("/pooling", body))["data"]
        # JSON has no NaN, so a server may write null, which NumPy converts to NaN.
        return at_steps(sequence, torch.from_numpy(np.array(answer["data"], np.float32)))


@asynccontextmanager
async def open_vllm(source: ModelSource, runtime: Runtime, stops_at_context: bool) -> AsyncIterator[VllmBackend]:
    if (scoring_file := source.file(SCORING_FILE)) is None:
        raise InputError(f"prmflow did not train {source.name}, so it cannot run on vLLM here. Leave out --engine.")
    if source.folder:  # The server starts in the workspace, and this folder was named from elsewhere.
        source = ModelSource(str(source.folder.resolve()), source.revision, source.parameter)
    scoring, command = ScoringConfig.load(scoring_file.parent), server_command(runtime, source) + POOLING
    if device().type == "cuda" and GPU_SHARE[0] not in runtime.vllm_command:
        command += GPU_SHARE
    async with aiohttp.ClientSession() as session, vllm_server(command, runtime, session) as url:
        pool = ServerPool(session, source, Runtime(retry_seconds=5), ParameterNames("runtime.vllm_command"))
        await pool.connect([url])
        encoder, context = Encoder(source.load(AutoTokenizer), scoring), context_of(source.load(AutoConfig))
        yield VllmBackend(source.name, pool, scoring, encoder, context, stops_at_context)
