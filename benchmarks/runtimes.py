"""The peers' CPU runtimes, on a transformers model's own weights: llama.cpp in Q8_0, and OpenVINO in int8.

The Makefile builds llama.cpp for this processor. Both get the token ids from prmflow's tokenizer.
"""

import logging
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

from prmflow.domains.chat_template import ChatFormat
from prmflow.model.prefixes import Tokens, shared_length
from prmflow.sampling.embedded import Decoder

CONTEXT, BATCH, MAX_SEQUENCES = 16384, 2048, 256
ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "smollm3": gguf.MODEL_ARCH.SMOLLM3}

Entry = tuple[int, int, int, bool]
"""A token, its position, its sequence, and whether its output is wanted."""

_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


class LlamaCpp:
    def __init__(self, body: Any, sequences: int = 1) -> None:
        """With one sequence, it gives hidden states. With more, it gives the logits of the tied embeddings."""
        self._embeddings = body.embed_tokens.weight.detach() if sequences == 1 else None
        llama_cpp.llama_log_set(_SILENCE, None)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as scratch:
            # It computes logits beside hidden states, so it is spared all but a few of their rows.
            _write_gguf(body, file := Path(scratch) / "model.gguf", 32 if sequences == 1 else body.config.vocab_size)
            self._model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_seq_max, options.kv_unified = CONTEXT, BATCH, sequences, True
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.embeddings, options.flash_attn_type = sequences == 1, llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._batch = llama_cpp.llama_batch_init(BATCH, body.config.hidden_size if sequences == 1 else 0, 1)
        self._output = llama_cpp.llama_get_embeddings_ith if sequences == 1 else llama_cpp.llama_get_logits_ith
        self._width = body.config.hidden_size if sequences == 1 else body.config.vocab_size
        self._last: Tokens = ()

    def hidden(self, tokens: Tokens, positions: Sequence[int]) -> Tensor:
        """It keeps what this sequence shares with the last, as llama.cpp's server does."""
        kept, wanted = min(shared_length(self._last, tokens), positions[0]), set(positions)
        self.drop(0, kept)
        self._last = tokens
        return self.run([(tokens[at], at, 0, at in wanted) for at in range(kept, len(tokens))])

    def run(self, entries: Sequence[Entry]) -> Tensor:
        batch, outputs = self._batch, [torch.zeros(0, self._width)]
        for first in range(0, len(entries), BATCH):
            batch.n_tokens = len(own := entries[first : first + BATCH])
            tokens = torch.tensor([entry[0] for entry in own])
            if self._embeddings is None:
                np.ctypeslib.as_array(batch.token, tokens.shape)[:] = tokens
            else:
                np.ctypeslib.as_array(batch.embd, (len(own), self._width))[:] = self._embeddings[tokens].float()
            for row, (_, position, sequence, is_wanted) in enumerate(own):
                batch.pos[row], batch.logits[row] = position, is_wanted
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            if status := llama_cpp.llama_decode(self._context, batch):
                raise SystemExit(f"llama.cpp failed with status {status}.")
            rows = (self._output(self._context, row) for row, entry in enumerate(own) if entry[3])
            outputs += [torch.tensor(np.ctypeslib.as_array(row, (1, self._width))) for row in rows]
        return torch.cat(outputs)

    def share(self, source: int, target: int, length: int) -> None:
        """Nothing is copied: both sequences then hold the same cells."""
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def drop(self, sequence: int, start: int = 0) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1)


class LlamaCppDecoder(Decoder):
    """The embedded engine's rollouts and random numbers, with llama.cpp's logits. Sequence 0 holds the preamble."""

    def __init__(self, model: Any, tokenizer: Any, batch: int, chat: ChatFormat, preamble: Tokens) -> None:
        super().__init__(model, tokenizer, batch, chat)
        self._runtime, self._preamble = LlamaCpp(model.base_model, MAX_SEQUENCES), preamble
        self._runtime.run([(token, at, 0, False) for at, token in enumerate(preamble)])
        self._used: set[int] = set()
        self._sequences: dict[int, int] = {}

    def _next_logits(self) -> Tensor:
        self._sequences = {id(draft): self._sequences[id(draft)] for draft in self._active}
        for ended in self._used - set(self._sequences.values()):
            self._runtime.drop(ended)
        entries = [
            (draft.tokens[-1], len(draft.job.prompt) + len(draft.tokens) - 1, self._sequences[id(draft)], True)
            for draft in self._active
        ]
        self._rows, forks = list(range(len(entries))), []
        free = (each for each in range(1, MAX_SEQUENCES) if each not in self._sequences.values())
        admitted = [self._waiting.popleft() for _ in range(min(self._batch - len(entries), len(self._waiting)))]
        for row, (job, drafts) in enumerate(groupby(admitted, key=lambda draft: draft.job), len(entries)):
            own = {id(draft): next(free) for draft in drafts}
            first, *others = own.values()
            start, end = shared_length(self._preamble, job.prompt[:-1]), len(job.prompt)
            self._runtime.share(0, first, start)
            entries += [(job.prompt[at], at, first, at == end - 1) for at in range(start, end)]
            forks += [(first, other, end) for other in others]
            self._sequences |= own
            self._rows += [row] * len(own)
        self._active += admitted
        self._used, logits = set(self._sequences.values()), self._runtime.run(entries)
        for fork in forks:
            self._runtime.share(*fork)
        return logits


def _write_gguf(body: Any, file: Path, vocabulary: int) -> None:
    config = body.config
    if config.model_type not in ARCHITECTURES or not config.tie_word_embeddings:
        raise SystemExit("The comparison with llama.cpp is written for SmolLM2 and SmolLM3.")
    writer = gguf.GGUFWriter(file, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    size = config.hidden_size // config.num_attention_heads
    for name, weight in (
        body.state_dict() | {"embed_tokens.weight": body.embed_tokens.weight.data[:vocabulary]}
    ).items():
        if re.search("[qk]_proj", name):  # llama.cpp rotates neighbours, where transformers rotates halves.
            weight = weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(weight.float().numpy(), kind)
        writer.add_tensor(names.get_name(f"model.{name}", [".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Layers(torch.nn.Module):
    def __init__(self, body: Any) -> None:
        super().__init__()
        self.layers, self.norm = body.layers, body.norm

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor) -> Any:
        for layer in self.layers:
            states = layer(states, position_embeddings=(cos, sin))
        return self.norm(states)


@torch.no_grad()
def _embedded(body: Any, tokens: Tokens) -> tuple[Tensor, ...]:
    """The rotations are made here, since OpenVINO would round their angles to bf16."""
    states = body.embed_tokens(torch.tensor([tokens])).float()
    return states, *body.rotary_emb(states, torch.arange(len(tokens))[None])


def openvino_graph(body: Any) -> Any:
    """With int8 weights. `body` is left in fp32."""
    os.environ |= {"CI": "true", "NNCF_CI": "1"}  # Or both send telemetry.
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    graph = openvino.convert_model(_Layers(body.float()), example_input=_embedded(body, tuple(range(8))))
    return nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT8_ASYM)


class OpenVino:
    def __init__(self, body: Any, graph: Any, precision: str, group_size: int) -> None:
        """Activations are quantised in groups of that size as they come, or not at all with 0."""
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": precision, "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(group_size)}
        self._body = body
        self._model = openvino.Core().compile_model(graph, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"})

    def hidden(self, tokens: Tokens, positions: Iterable[int]) -> Tensor:
        states = self._model([each.numpy() for each in _embedded(self._body, tokens)])[0]
        return torch.tensor(states[0, list(positions)])
