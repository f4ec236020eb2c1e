"""An engine in this process, on transformers, for machines with no vLLM."""

import asyncio
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prmflow.core.errors import InputError
from prmflow.core.progress import beat, count_tokens
from prmflow.domains.prompt import Prompt
from prmflow.inference.attention import obstacle_to_sharing
from prmflow.inference.completions import Completion, Request
from prmflow.inference.hardware import compute, device, fastest_dtype, keep_freed_memory
from prmflow.inference.prefixes import Tokens
from prmflow.inference.prepacking import prepack
from prmflow.inference.source import ModelSource
from prmflow.rollout.embedded.decoder import Decoder, Job

USE_VLLM = "Set runtime.engine to vllm, or give a server in runtime.urls."


class EmbeddedEngine:
    def __init__(self, model: Any, tokenizer: Any, preamble: Tokens, batch: int) -> None:
        self._tokenizer, self._config = tokenizer, model.config
        self._require_full_attention(len(preamble))
        with torch.inference_mode():
            self.decoder = Decoder(model, tokenizer, preamble, batch)
            self._require_stock_logits(model, preamble)
        self._new: list[Job] = []
        self._open: dict[Job, asyncio.Future[None]] = {}
        self._loop: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, source: ModelSource, prompt: Prompt, batch: int) -> "EmbeddedEngine":
        def load() -> EmbeddedEngine:
            tokenizer = source.load(AutoTokenizer)
            model = source.load(AutoModelForCausalLM, dtype=fastest_dtype("sampling")).to(device())
            prepack(model)
            preamble = tokenizer.encode(prompt.preamble or "\n", add_special_tokens=not prompt.is_chat)
            return cls(model, tokenizer, tuple(preamble), batch)

        keep_freed_memory()
        return await compute(load)

    async def complete(self, request: Request) -> list[Completion]:
        job = Job(request, tuple(self._tokenizer.encode(request.prompt, add_special_tokens=request.add_special_tokens)))
        if len(job.prompt) >= getattr(self._config, "max_position_embeddings", torch.inf):
            if request.prompt == request.bare_prompt:
                return [Completion.failed("its question fills the model's context")] * request.n
            return [Completion("", 0, "length")] * request.n
        self._require_full_attention(len(job.prompt) + request.max_tokens)
        done = self._open[job] = asyncio.get_running_loop().create_future()
        self._new.append(job)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._decode())
        await asyncio.shield(done)
        return [job.completions[index] for index in range(request.n)]

    async def close(self) -> None:
        if self._loop is not None:
            self._loop.cancel()

    async def _decode(self) -> None:
        try:
            while self._open:
                jobs, self._new = self._new, []
                for job in await compute(partial(self.decoder.step, jobs)):
                    self._open.pop(job).set_result(None)
                    beat()
                count_tokens(self.decoder.written)
        except Exception as error:
            while self._open:
                self._open.popitem()[1].set_exception(error)

    def _require_full_attention(self, length: int) -> None:
        if obstacle_to_sharing(self._config, length):
            raise InputError(f"The embedded engine needs full attention over {length} tokens. {USE_VLLM}")

    def _require_stock_logits(self, model: Any, preamble: Tokens) -> None:
        """Compares logits with the stock model's, since some models cap or scale them in code that is bypassed."""
        reader = self.decoder.reader
        ours = model.get_output_embeddings()(reader.hidden(reader.preamble.slots[:8])).float()
        stock = model(torch.tensor([preamble[:8]], device=model.device), use_cache=False).logits[0].float()
        if (ours - stock).norm() > 0.1 * stock.norm() or getattr(self._config, "attn_logit_softcapping", None):
            raise InputError(f"The embedded engine cannot reproduce a {self._config.model_type} model. {USE_VLLM}")
