"""The forward pass of a frozen backbone, up to the deepest layer that a head may use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prmflow.config.training import Train
from prmflow.core.errors import InputError
from prmflow.inference.hardware import device
from prmflow.inference.precision import loading_dtype, speed_up
from prmflow.reward.encoder import Encoded
from prmflow.reward.pooling import span_means
from prmflow.training.backbone import load_classifier

PASS_TOKENS = 2048


class FrozenBackbone:
    def __init__(self, params: Train, layers: Sequence[int], precision: str) -> None:
        self._network = load_classifier(params, loading_dtype(precision), max(layers)).to(device()).eval()
        self._layers, self._body = layers, self._network.base_model
        speed_up(self._body, precision)
        norms = [each for each in self._body.children() if type(each).__name__.endswith("Norm")]
        if not norms:
            raise InputError(f"{params.backbone} has no final norm to cut it under. Set train.mode to fine_tune.")
        self._norm = norms[-1]

    @torch.inference_mode()
    def features(self, steps: Sequence[Encoded]) -> Tensor:
        """[steps, spans, layers, hidden size]. The spans are a step's last token, then its pooled spans."""
        spans = [(each.tokens, [(own := each.spans(*each.ends))[0][-1:], *own]) for each in steps]
        means = span_means(self._network, spans, self._hidden_states, PASS_TOKENS)
        return means.view(len(steps), len(spans[0][1]), len(self._layers), -1)

    def _hidden_states(self, inputs: dict[str, Any], positions: Tensor) -> Tensor:
        """The chosen layers' hidden states after the final norm, as a model truncated there would give them."""
        output = self._body(**inputs, output_hidden_states=True)
        earlier = [self._norm(output.hidden_states[layer]) for layer in self._layers[:-1]]
        return torch.cat([*earlier, output.last_hidden_state], 2).flatten(0, 1)[positions]
