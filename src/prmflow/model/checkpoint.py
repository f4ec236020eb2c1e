"""Loading a reward model from a folder or the Hub, whoever trained it. No code that comes with a model is run."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from prmflow.config.hub import ModelSource
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.hardware.devices import chosen_device, has_bf16, loading_dtype, resolved, speed_up
from prmflow.model.classifier import head_of, is_causal, load_whole, logit_scale, open_classifier, with_head
from prmflow.model.encoder import Encoder, Layout
from prmflow.model.network import Network
from prmflow.model.published import LAYOUTS, PublishedLayout, QwenPrm, Skywork
from prmflow.model.scores import SCORING_FILE, ScoringConfig

VALUE_HEAD = "v_head.summary"
BY_NAME = {r"math-shepherd-[\w.-]*prm": "plus_minus", r"llama3\.1-8b-prm": "chat_plus_minus"}
"""These are stock language models, which only their names tell from any other."""


def load_network(
    source: ModelSource,
    layout: str | None = None,
    step_tag: str | None = None,
    *,
    fast: bool = False,
    precision: str | None = None,
    device: str | None = None,
) -> Network:
    """`precision` defaults to the one saved with the model, if any."""
    on, own = chosen_device(device), open_layout(source, layout, step_tag)
    # In bf16, scores shift in the second decimal with the batch. That is accepted on a GPU, or if `fast`.
    default = "bf16" if (fast or on.type == "cuda") and has_bf16(on) else "fp32"
    precision = resolved(precision or own.scoring.precision or default, on)
    dtype = loading_dtype(precision)
    module = open_published(source, own, dtype) if isinstance(own, PublishedLayout) else open_classifier(source, dtype)
    speed_up(module.to(on).base_model, precision)
    # Logits in bf16 are coarse enough to tie.
    head_of(module).float().register_forward_pre_hook(lambda _, inputs: inputs[0].to(torch.float32))
    return Network(module, own, own.scoring)


def load_folder(folder: Path, *, fast: bool = False) -> Network:
    return load_network(ModelSource(str(folder), "main", "the model"), fast=fast)


def open_layout(source: ModelSource, name: str | None, step_tag: str | None) -> Layout:
    """How the model reads a solution, and how its outputs are read. No weights are loaded."""
    source.check()
    if (file := source.file(SCORING_FILE)) is None:
        return _published_layout(source, name, step_tag)
    if name or step_tag:
        raise InputError(f"{source.name} was trained by prmflow, and knows its layout. Give no layout or step tag.")
    return Encoder(source.load(AutoTokenizer), ScoringConfig.load(file.parent))


def _published_layout(source: ModelSource, name: str | None, step_tag: str | None) -> PublishedLayout:
    if (name := name or _layout_of(source)) not in LAYOUTS:
        raise InputError(f"There is no layout {name!r}. Choose one of: {', '.join(LAYOUTS)}.")
    layout = LAYOUTS[name](source.load(AutoTokenizer), step_tag)
    if layout.needs_template and not layout.tokenizer.chat_template:
        raise InputError(f"The layout {name} needs a chat template, and {source.name} has none. Choose another.")
    note(f"Reading {source.name} in the layout {name}, with the step tag {layout.tag!r}.")
    return layout


def _layout_of(source: ModelSource) -> str:
    config = source.config()
    architecture = (config.get("architectures") or ["model"])[0]
    if architecture.endswith("ForTokenClassification"):
        return "token_classifier"
    if architecture == "Qwen2ForProcessRewardModel":
        return "qwen"
    if f"{VALUE_HEAD}.weight" in source.weight_files():
        return "skywork"
    for pattern, layout in BY_NAME.items():
        if re.search(pattern, str(source.folder.absolute()) if source.folder else source.name, re.IGNORECASE):
            return layout
    raise InputError(
        f"{source.name} is a {architecture}, with no head that scores steps. Give a process reward model. If it is "
        f"one, name its layout: {', '.join(LAYOUTS)}."
    )


def open_published(source: ModelSource, layout: PublishedLayout, dtype: Any) -> Any:
    if layout.signs:
        module = _on_signs(load_whole(source, AutoModelForCausalLM, dtype=dtype), layout)
    elif isinstance(layout, QwenPrm):
        module = load_whole(source, _qwen_class(), dtype=dtype, num_labels=2)
    elif isinstance(layout, Skywork):
        module = open_classifier(source, dtype, num_labels=1, key_mapping={f"^{VALUE_HEAD}": "score"})
    else:
        module = open_classifier(source, dtype)
    if module.config.num_labels > 3 or not is_causal(module):
        raise InputError(f"{source.name} is not a decoder with at most three labels. Give a process reward model.")
    return module


def _on_signs(model: Any, layout: PublishedLayout) -> Any:
    """Keeps two rows of the language model's head, which makes it a classifier."""
    rows, whole = [layout.ids(sign)[-1] for sign in layout.signs], model.get_output_embeddings().state_dict()
    module = with_head(model.base_model, ["negative", "positive"], has_bias="bias" in whole).eval()
    for name, weights in whole.items():
        head_of(module).state_dict()[name].copy_(weights[rows] * logit_scale(model.config))
    if cap := softcap_of(module):
        head_of(module).register_forward_hook(lambda _, __, logits: (logits / cap).tanh() * cap)
    return module


def softcap_of(module: Any) -> float | None:
    return getattr(module.config.get_text_config(), "final_logit_softcapping", None)


def _qwen_class() -> Any:
    from transformers import Qwen2ForTokenClassification

    class TwoLayerHead(Qwen2ForTokenClassification):
        def __init__(self, config: Any) -> None:
            super().__init__(config)  # type: ignore[no-untyped-call]
            size = config.hidden_size
            self.add_module("score", nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, 2)))

    return TwoLayerHead
