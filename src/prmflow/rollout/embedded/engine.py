"""An engine in this process, on transformers, for machines with no vLLM."""

import asyncio
from functools import cache, partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prmflow.core.progress import beat, count_tokens, note
from prmflow.domains.chat_template import PLAIN_TEXT, ChatFormat
from prmflow.domains.prompt import Prompt
from prmflow.inference.attention import obstacle_to_sharing
from prmflow.inference.completions import Completion, Request
from prmflow.inference.hardware import compute, device, fastest_dtype, keep_freed_memory
from prmflow.inference.prefixes import Tokens
from prmflow.inference.prepacking import prepack
from prmflow.inference.source import ModelSource
from prmflow.rollout.embedded.decoder import Decoder, Job, SharingDecoder
from prmflow.rollout.embedded.stock import StockDecoder, obstacle_in


class EmbeddedEngine:
    def __init__(self, model: Any, tokenizer: Any, preamble: Tokens, batch: int, chat: ChatFormat = PLAIN_TEXT) -> None:
        self._tokenizer, self._config, self._obstacle = tokenizer, model.config, obstacle_in(model, preamble)
        self._stock = StockDecoder(model, tokenizer, batch, chat)
        self.decoder: Decoder = self._stock
        if self._obstacle is None:
            prepack(model)
            with torch.inference_mode():
                self.decoder = SharingDecoder(model, tokenizer, batch, chat, preamble)
        self._new: list[tuple[Decoder, Job]] = []
        self._open: dict[Job, asyncio.Future[None]] = {}
        self._loop: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, source: ModelSource, prompt: Prompt, batch: int) -> "EmbeddedEngine":
        def load() -> EmbeddedEngine:
            tokenizer = source.load(AutoTokenizer)
            model = source.load(AutoModelForCausalLM, dtype=fastest_dtype("sampling")).to(device())
            preamble = tokenizer.encode(prompt.preamble or "\n", add_special_tokens=not prompt.is_chat)
            return cls(model, tokenizer, tuple(preamble), batch, prompt.chat_format)

        keep_freed_memory()
        return await compute(load)

    async def complete(self, request: Request) -> list[Completion]:
        job = Job(request, tuple(self._tokenizer.encode(request.prompt, add_special_tokens=request.add_special_tokens)))
        if len(job.prompt) >= self.decoder.context:
            if request.prompt == request.bare_prompt:
                return [Completion.failed("its question fills the model's context")] * request.n
            return [Completion("", 0, "length")] * request.n
        if obstacle := self._obstacle or obstacle_to_sharing(self._config, len(job.prompt) + request.max_tokens):
            _warn_of_slowness(obstacle)
        done = self._open[job] = asyncio.get_running_loop().create_future()
        self._new.append((self._stock if obstacle else self.decoder, job))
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
                new, self._new = self._new, []
                for decoder in dict.fromkeys((self.decoder, self._stock)):
                    jobs = [job for own, job in new if own is decoder]
                    if jobs or decoder.is_busy:
                        for job in await compute(partial(decoder.step, jobs)):
                            self._open.pop(job).set_result(None)
                            beat()
                        count_tokens(decoder.written)
        except Exception as error:
            while self._open:
                self._open.popitem()[1].set_exception(error)


@cache
def _warn_of_slowness(obstacle: str) -> None:
    note(f"warning: the policy is sampled one request at a time, because {obstacle}. runtime.engine: vllm is faster.")
