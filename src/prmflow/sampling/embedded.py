"""An engine in this process, on transformers, for machines with no vLLM."""

import asyncio
from functools import cache, partial
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache

from prmflow.config.hub import ModelSource
from prmflow.core.completions import Completion, Request
from prmflow.core.progress import beat, count_tokens, note
from prmflow.domains.chat_template import PLAIN_TEXT, ChatFormat
from prmflow.domains.prompt import Prompt
from prmflow.hardware.devices import compute, device, fastest_dtype, keep_freed_memory, prepack
from prmflow.model.attention import obstacle_to_sharing, rope_switch, without_cudnn
from prmflow.model.prefixes import Tokens
from prmflow.sampling.decoder import Decoder, Decoding, SharingDecoder

_note_once = cache(note)


class EmbeddedEngine:
    def __init__(self, model: Any, tokenizer: Any, preamble: Tokens, batch: int, chat: ChatFormat = PLAIN_TEXT) -> None:
        self._tokenizer, self._config, self._obstacle = tokenizer, model.config, _obstacle_in(model, preamble)
        self._stock = StockDecoder(model, tokenizer, batch, chat)
        self.decoder: Decoder = self._stock
        if self._obstacle is None:
            prepack(model)
            with torch.inference_mode():
                self.decoder = SharingDecoder(model, tokenizer, batch, chat, preamble)
        self._new: list[tuple[Decoder, Decoding]] = []
        self._open: dict[Decoding, asyncio.Future[None]] = {}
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
        prompt = self._tokenizer.encode(request.prompt, add_special_tokens=request.add_special_tokens)
        job = Decoding(request, tuple(prompt))
        if len(job.prompt) >= self.decoder.context:
            if request.prompt == request.bare_prompt:
                return [Completion.failed("its question fills the model's context")] * request.n
            return [Completion("", 0, "length")] * request.n
        if obstacle := self._obstacle or obstacle_to_sharing(self._config, len(job.prompt) + request.max_tokens):
            slowly = "the policy is sampled one request at a time"
            _note_once(f"warning: {slowly}, because {obstacle}. runtime.engine: vllm is faster.")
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


@torch.inference_mode()
def _obstacle_in(model: Any, preamble: Tokens) -> str | None:
    """Why every rollout needs the stock decoder. A config does not say all of it, so a few tokens are run."""
    if obstacle := obstacle_to_sharing(model.config, len(preamble)):
        return obstacle
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        return "it caps its attention"
    output = model(torch.tensor([preamble[:8]], device=model.device), use_cache=True, output_hidden_states=True)
    layers: list[Any] = [layer for cache in _caches_in(output).values() for layer in cache.layers]
    if len({each.shape for layer in layers for each in (layer.keys, layer.values) if each is not None}) > 1:
        return "its keys and values differ in size"
    plain = model.get_output_embeddings()(output.hidden_states[-1]).float()
    # Weights that give NaN are reported by the first sample.
    return None if torch.allclose(plain, output.logits.float(), equal_nan=True) else "it caps or scales its logits"


class StockDecoder(Decoder):
    """A batch holds the samples of one request. They are equally long, so no layer ever sees padding."""

    def __init__(self, model: Any, tokenizer: Any, batch: int, chat: ChatFormat) -> None:
        super().__init__(model, tokenizer, batch, chat)
        self._caches: dict[str, Cache] = {}
        self._cached_rows = 0
        self._rows: list[int] = []
        """Each active rollout's row in the cache."""

    def _next_logits(self) -> Tensor:
        if not self._active:
            job = self._waiting[0].job
            count = len(list(takewhile(lambda draft: draft.job is job, islice(self._waiting, self._batch))))
            self._active, self._rows = [self._waiting.popleft() for _ in range(count)], [0] * count
            return self._forward([job.prompt], {}).expand(count, -1)
        texts = [(*draft.job.prompt, *draft.tokens) for draft in self._active]
        rows, self._rows = self._rows, list(range(len(texts)))
        if not self._caches or len(texts[0]) - 1 == rope_switch(self._model.config):
            return self._forward(texts, {})
        if rows != list(range(self._cached_rows)):
            for each in self._caches.values():
                each.reorder_cache(torch.LongTensor(rows))
        return self._forward([text[-1:] for text in texts], self._caches)

    def _forward(self, texts: list[Tokens], caches: dict[str, Cache]) -> Tensor:
        ids = torch.tensor(texts, device=self._model.device)
        with without_cudnn():
            output = self._model(ids, use_cache=True, logits_to_keep=1, **caches)
        self._caches, self._cached_rows = _caches_in(output), len(texts)
        logits: Tensor = output.logits[:, -1]
        return logits

    def _free(self, slot: int) -> None:
        self._rows[slot] = self._rows[-1]
        self._rows.pop()


def _caches_in(output: Any) -> dict[str, Cache]:
    """By the name under which the model takes each back, which differs between releases of transformers."""
    return {name: value for name, value in output.items() if isinstance(value, Cache)}
