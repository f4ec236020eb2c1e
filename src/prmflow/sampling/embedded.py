"""An engine in this process, on transformers, for machines with no vLLM."""

import asyncio
import math
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Cache

from prmflow.config.hub import ModelSource
from prmflow.core.completions import Completion, Request
from prmflow.core.errors import InputError
from prmflow.core.progress import beat, count_tokens, note_once
from prmflow.domains.chat_template import PLAIN_TEXT, ChatFormat
from prmflow.domains.prompt import Prompt
from prmflow.hardware.devices import (
    compute,
    device,
    fastest_dtype,
    keep_freed_memory,
    loading_dtype,
    prepack,
    resolved,
    speed_up,
)
from prmflow.model.attention import obstacle_to_sharing, rope_switch, without_cudnn
from prmflow.model.classifier import empty_body
from prmflow.model.kv_cache import KVCache
from prmflow.model.prefixes import PrefixReader, Tokens, shared_length

# A CPU samples few enough rows of probabilities at once for its cache. A GPU is waited for after each batch of rows.
SAMPLING_ROWS = {"cpu": 8, "cuda": 128}


@dataclass(eq=False)
class Decoding:
    """One request, and its completions as they finish."""

    request: Request
    prompt: Tokens
    completions: dict[int, Completion] = field(default_factory=dict)


@dataclass
class PartialCompletion:
    """A completion that is still being sampled."""

    job: Decoding
    index: int
    rng: random.Random
    tokens: list[int] = field(default_factory=list)


class Decoder(ABC):
    def __init__(self, model: Any, tokenizer: Any, batch: int, chat: ChatFormat) -> None:
        self._model, self._tokenizer, self._batch, self._chat = model, tokenizer, batch, chat
        self._waiting: deque[PartialCompletion] = deque()
        self._active: list[PartialCompletion] = []
        self._rows: list[int] = []
        """Each active rollout's row in the cache and in the logits. Those with the same tokens so far may share one."""
        self.written = 0
        """How many tokens the last step sampled."""
        ends = model.generation_config.eos_token_id
        self._end_tokens = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends]), *chat.turn_end}
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._active)

    @abstractmethod
    def _next_logits(self) -> Tensor:
        """Admits waiting rollouts where there is room, and returns the logits that `_rows` refers to."""

    def step(self, new_jobs: Sequence[Decoding]) -> list[Decoding]:
        """Takes on `new_jobs`, and returns the jobs that this step finished."""
        for job in new_jobs:
            for index in range(job.request.n):
                self._waiting.append(PartialCompletion(job, index, random.Random(job.request.seed + index)))
        logits, tokens = self._next_logits(), []
        size = SAMPLING_ROWS[logits.device.type]
        for first in range(0, len(self._active), size):
            tokens += _sample(logits[self._rows[first : first + size]], self._active[first : first + size])

        finished, self.written = [], len(tokens)
        for index, draft in reversed(list(enumerate(self._active))):
            draft.tokens.append(tokens[index])
            if completion := self._completion(draft):
                del self._active[index], self._rows[index]
                draft.job.completions[draft.index] = completion
                if len(draft.job.completions) == draft.job.request.n:
                    finished.append(draft.job)
        return finished

    def _completion(self, draft: PartialCompletion) -> Completion | None:
        request, count = draft.job.request, len(draft.tokens)
        if draft.tokens[-1] in self._end_tokens:
            return Completion(self._text(draft, draft.tokens[:-1]), count, "end_token")
        # A stop string spans at most as many tokens as it has characters.
        tail = self._tokenizer.decode(draft.tokens[-max(map(len, request.stop), default=1) :])
        if any(stop in tail for stop in request.stop):
            text = self._text(draft, draft.tokens)
            if ends := [text.index(stop) + len(stop) for stop in request.stop if stop in text]:
                return Completion(text[: min(ends)], count, "stop_string")
        if count >= request.max_tokens or len(draft.job.prompt) + count >= self.context:
            return Completion(self._text(draft, draft.tokens), count, "length")
        return None

    def _text(self, draft: PartialCompletion, tokens: list[int]) -> str:
        # Decoded after the prompt's last token, since some tokenizers drop a space at the start of a text.
        lead, skips = list(draft.job.prompt[-1:]), not self._chat.kept_tokens
        before, after = (self._tokenizer.decode(ids, skip_special_tokens=skips) for ids in (lead, lead + tokens))
        return str(after[len(before) :])


def _sample(logits: Tensor, drafts: Sequence[PartialCompletion]) -> list[int]:
    """Inverse transform sampling with each rollout's own generator, so the rest of the batch has no effect."""
    settings = [(draft.job.request.temperature, draft.job.request.top_p, draft.rng.random()) for draft in drafts]
    temperature, top_p, uniform = torch.tensor(settings, device=logits.device).T[..., None]
    probabilities = (logits.float() / temperature.clamp(min=1e-5)).softmax(1)
    if (top_p < 1).any():
        ranked, order = probabilities.sort(1, descending=True)
        probabilities.scatter_(1, order, ranked * (ranked.cumsum(1) - ranked < top_p))
    cumulative = probabilities.cumsum(1)
    if cumulative[:, -1].isnan().any():
        raise InputError("policy.model gives NaN for token probabilities. Its weights are damaged: restore them.")
    picks = torch.searchsorted(cumulative, (uniform * cumulative[:, -1:]).clamp(min=1e-30))
    return picks[:, 0].tolist()


class SharingDecoder(Decoder):
    """Batches the rollouts of all requests. It reads each prefix once, be it a prompt's or one that was sampled."""

    def __init__(self, model: Any, tokenizer: Any, batch: int, chat: ChatFormat, preamble: Tokens) -> None:
        super().__init__(model, tokenizer, batch, chat)
        self.reader = PrefixReader(model, preamble)
        self._kv_cache = KVCache(model, self.reader.kv(self.reader.preamble))

    def _next_logits(self) -> Tensor:
        branches: dict[tuple[int, int], int] = {}
        steps = zip(self._rows, (draft.tokens[-1] for draft in self._active), strict=True)
        self._rows = [branches.setdefault(step, len(branches)) for step in steps]
        hidden = [self._kv_cache.advance(list(branches)), *self._admit()]
        logits: Tensor = self._model.get_output_embeddings()(torch.cat(hidden))
        return logits

    def _admit(self) -> list[Tensor]:
        room = self._batch - len(self._active)
        # Prefill is a forward pass of its own, which is worth it only for several prompts at a time.
        if room < min(len(self._waiting), self._batch // 8):
            return []
        drafts = [self._waiting.popleft() for _ in range(min(room, len(self._waiting)))]
        counts = {job: len(list(own)) for job, own in groupby(drafts, key=lambda draft: draft.job)}
        passes, hidden = self.reader.read([(job.request.family, job.prompt) for job in counts]), []
        for count, prompt in zip(counts.values(), chain.from_iterable(passes), strict=True):
            start = shared_length(self.reader.preamble.tokens, prompt.tokens)
            self._rows += [self._kv_cache.add(start, self.reader.kv(prompt, start))] * count
            hidden.append(self.reader.hidden(prompt.slots[-1:]))
        self._active += drafts
        return hidden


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
            if resolved("auto") == "int8" and _is_dense(source.load(AutoConfig)):
                speed_up(model := source.load(AutoModelForCausalLM, dtype=loading_dtype("int8")), "int8")
            else:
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
            note_once(f"warning: {slowly}, because {obstacle}. runtime.engine: vllm is faster.")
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


def _is_dense(config: Any) -> bool:
    """Experts are no linear layers. Beside layers in int8 they would run in fp32, at twice the memory."""
    return (body := empty_body(config)) is not None and all(each.dim() < 3 for each in body.parameters())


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

    def _next_logits(self) -> Tensor:
        if not self._active:
            job = self._waiting[0].job
            count = len(list(takewhile(lambda draft: draft.job is job, islice(self._waiting, self._batch))))
            self._active, self._rows = [self._waiting.popleft() for _ in range(count)], [0] * count
            return self._forward([job.prompt], {})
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


def _caches_in(output: Any) -> dict[str, Cache]:
    """By the name under which the model takes each back, which differs between releases of transformers."""
    return {name: value for name, value in output.items() if isinstance(value, Cache)}
