"""The backend that scores with vLLM's pooling runner, in a server that it starts."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory

import aiohttp
import numpy as np
import torch
from transformers import AutoConfig

from prmflow.config.hub import ModelSource
from prmflow.config.params import RuntimeParams
from prmflow.core.errors import InputError
from prmflow.hardware.devices import device
from prmflow.model.checkpoint import open_published, softcap_of
from prmflow.model.encoder import Encoded, Layout
from prmflow.model.network import context_length, to_probabilities, within_context
from prmflow.model.published import PublishedLayout, QwenPrm, Skywork
from prmflow.model.scores import ScoringConfig, Solution, StepProbabilities
from prmflow.model.servers.endpoint import ParameterNames
from prmflow.model.servers.pool import ServerPool, server_command, vllm_server

POOLING = ["--runner", "pooling", "--pooler-config.task", "token_classify"]
EVERY_TOKEN = ["--pooler-config.tok_pooling_type", "ALL"]
"""For Qwen's model vLLM would give outputs only at what it takes for a tag."""
# A new champion's server starts while the old one still runs, so each gets under half of the GPU.
GPU_SHARE = ["--gpu-memory-utilization", "0.4"]


@dataclass(frozen=True)
class VllmBackend:
    name: str
    pool: ServerPool
    scoring: ScoringConfig
    layout: Layout
    context: int | None

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        return await asyncio.gather(*map(self._solution, solutions))

    async def _solution(self, solution: Solution) -> StepProbabilities:
        sequences, steps = await asyncio.to_thread(within_context, self.layout, *solution, self.context)
        each = await asyncio.gather(*map(self._logits, sequences))
        logits = torch.cat(each) if each else torch.zeros(0, 1)
        return to_probabilities(logits, sequences, steps, self.scoring, self.name)

    async def _logits(self, sequence: Encoded) -> torch.Tensor:
        """One row for each scored part."""
        body = {"input": sequence.tokens, "task": "token_classify", "use_activation": False}
        [answer] = (await self.pool.post("/pooling", body))["data"]
        # JSON has no NaN, so a server may write null, which NumPy converts to NaN.
        outputs = torch.from_numpy(np.array(answer["data"], np.float32))
        means = ([outputs[span.start : span.stop].mean(0) for span in sequence.spans(part)] for part in sequence.ends)
        return torch.stack([torch.stack(own).mean(0) for own in means])


@asynccontextmanager
async def open_vllm(source: ModelSource, layout: Layout, runtime: RuntimeParams) -> AsyncIterator[VllmBackend]:
    with _in_a_form_for_vllm(source, layout) as served:
        command = server_command(runtime, served) + POOLING
        if device().type == "cuda" and GPU_SHARE[0] not in runtime.vllm_command:
            command += GPU_SHARE
        if isinstance(layout, QwenPrm):
            command += EVERY_TOKEN
        async with aiohttp.ClientSession() as session, vllm_server(command, runtime, session) as url:
            keys = ParameterNames("runtime.vllm_command")
            pool = ServerPool([url], session, served, RuntimeParams(retry_seconds=5), keys)
            await pool.connect()
            yield VllmBackend(source.name, pool, layout.scoring, layout, context_length(source.load(AutoConfig)))


@contextmanager
def _in_a_form_for_vllm(source: ModelSource, layout: Layout) -> Iterator[ModelSource]:
    """vLLM knows Qwen's head and prmflow's. Any other model is saved as a token classifier while it is served."""
    if not isinstance(layout, PublishedLayout) or isinstance(layout, QwenPrm):
        # The server starts in the workspace, and a folder may have been named from elsewhere.
        yield replace(source, name=str(source.folder.resolve())) if source.folder else source
        return
    module = open_published(source, layout, "auto")
    if layout.signs and softcap_of(module):
        raise InputError(f"vLLM cannot cap the logits of {source.name} at its step tags. Leave out --engine.")
    with TemporaryDirectory() as folder:
        with redirect_stdout(sys.stderr):  # Saving imports DeepSpeed, which would log among the results.
            module.save_pretrained(folder, save_original_format=not isinstance(layout, Skywork))
        layout.tokenizer.save_pretrained(folder)
        del module
        yield replace(source, name=folder)
