"""Decoding with a model's own attention and cache, which is slower, for models that cannot share prefixes."""

from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from prmflow.domains.chat_template import ChatFormat
from prmflow.inference.attention import obstacle_to_sharing, rope_switch, without_cudnn
from prmflow.inference.prefixes import Tokens
from prmflow.rollout.embedded.decoder import Decoder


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
            for cache in self._caches.values():
                cache.reorder_cache(torch.LongTensor(rows))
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


@torch.inference_mode()
def obstacle_in(model: Any, preamble: Tokens) -> str | None:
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


def _caches_in(output: Any) -> dict[str, Cache]:
    """By the name under which the model takes each back, which differs between releases of transformers."""
    return {name: value for name, value in output.items() if isinstance(value, Cache)}
