"""The forward pass of a frozen backbone, up to the deepest layer that a head may use."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from prmflow.config.training import Train
from prmflow.inference.classifier import logit_scale, stored_head, without_load_report
from prmflow.inference.hardware import device
from prmflow.inference.precision import loading_dtype, speed_up
from prmflow.inference.source import backbone_source
from prmflow.reward.encoder import Encoded
from prmflow.reward.pooling import span_means
from prmflow.reward.surprise import arithmetic_tokens
from prmflow.training.backbone import load_classifier, outputs_of
from prmflow.training.frozen.cutting import blocks_of, final_norm
from prmflow.training.parent import is_classifier, parent_of

PASS_TOKENS = 2048


class NextTokens(NamedTuple):
    """The part of a language model's own head that predicts digits and operators."""

    tokens: tuple[int, ...]
    weights: Tensor  # [tokens, hidden size]


def next_tokens(params: Train, tokenizer: Any) -> NextTokens | None:
    """None if the backbone came without such a head. A model of prmflow's has the rows that it was exported with."""
    source, tokens = backbone_source(params), arithmetic_tokens(tokenizer)
    if is_classifier(source.config()):
        if not ((parent := parent_of(params)) and (tokens := parent.scoring.next_tokens)):
            return None
        return NextTokens(tokens, stored_head(source)["weight"][1 : len(tokens) + 1])
    with without_load_report():
        network, report = source.load(AutoModelForCausalLM, dtype="auto", output_loading_info=True)
    if report["missing_keys"] or not tokens:
        return None
    weights = network.get_output_embeddings().weight.detach()[list(tokens)].float() * logit_scale(network.config)
    # A shift that all share changes no chance, and logits near 0 keep more of their precision in bf16.
    return NextTokens(tokens, weights - weights.mean(0))


class FrozenBackbone:
    def __init__(self, params: Train, layers: Sequence[int], precision: str, by_token: bool) -> None:
        network = load_classifier(params, loading_dtype(precision), outputs_of(params), max(layers))
        self._network = network.to(device()).eval()
        self._layers, self._body, self._by_token = layers, self._network.base_model, by_token
        speed_up(self._body, precision)
        self._norm, self._earlier = final_norm(self._body), list[Tensor]()
        # Families number their `hidden_states` in different ways, and those would keep every layer's.
        for layer in layers[:-1]:
            blocks_of(self._body)[layer - 1].register_forward_hook(self._keep)

    @torch.inference_mode()
    def features(self, parts: Sequence[Encoded]) -> Tensor:
        """[rows, spans, layers, hidden size]. A row is a token, or a part: its last token, then its pooled spans."""
        rows = [self._rows(each.spans(*each.ends)) for each in parts]
        spans = [(each.tokens, [span for row in own for span in row]) for each, own in zip(parts, rows, strict=True)]
        means = span_means(self._network, spans, self._hidden_states, PASS_TOKENS)
        return means.view(sum(map(len, rows)), len(rows[0][0]), len(self._layers), -1)

    def _rows(self, spans: Sequence[range]) -> list[list[range]]:
        return [[range(token, token + 1)] for token in spans[0]] if self._by_token else [[spans[0][-1:], *spans]]

    def _hidden_states(self, inputs: dict[str, Any], positions: Tensor) -> Tensor:
        """The chosen layers' hidden states after the final norm, as a model truncated there would give them."""
        self._earlier.clear()
        last = self._body(**inputs).last_hidden_state
        return torch.cat([*self._earlier, last], 2).flatten(0, 1)[positions]

    def _keep(self, block: Any, inputs: Any, output: Any) -> None:
        self._earlier.append(self._norm(output[0] if isinstance(output, tuple) else output))
