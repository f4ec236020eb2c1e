"""Loading a reward model: prmflow's own, or one of a public layout. No code that comes with a model is run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer, PreTrainedConfig

from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.inference.hardware import chosen_device, has_bf16, is_causal
from prmflow.inference.precision import loading_dtype, resolved, speed_up
from prmflow.inference.source import ModelSource
from prmflow.reward.encoder import Encoder
from prmflow.reward.layouts import ChatPlusMinus, PlusMinus, QwenPrm, TokenClassifier
from prmflow.reward.network import Network
from prmflow.reward.scores import SCORING_FILE, ScoringConfig

LAYOUTS: dict[str, Any] = {
    "token_classifier": TokenClassifier,
    "plus_minus": PlusMinus,
    "chat_plus_minus": ChatPlusMinus,
    "qwen": QwenPrm,
}
BY_ARCHITECTURE = {
    "ForTokenClassification": "token_classifier",
    "ForCausalLM": "plus_minus",
    "Qwen2ForProcessRewardModel": "qwen",
}


def load_network(
    source: ModelSource,
    layout: str | None = None,
    step_tag: str | None = None,
    *,
    fast: bool = False,
    precision: str | None = None,
    device: str | None = None,
) -> Network:
    """Loads a reward model in `precision`, which defaults to the one saved with the model, if any."""
    on = chosen_device(device)
    source.check()
    scoring_file = source.file(SCORING_FILE)
    scoring = ScoringConfig.load(scoring_file.parent) if scoring_file else None
    if chosen := precision or (scoring.precision if scoring else None):
        network = _load(source, scoring, layout, step_tag, loading_dtype(chosen := resolved(chosen, on)))
        speed_up(network.module.to(on).base_model, chosen)
        _in_fp32(network.head)
        return network
    # In bf16, scores shift in the second decimal with the batch. That is accepted on a GPU, or if `fast`.
    dtype = torch.bfloat16 if (fast or on.type == "cuda") and has_bf16(on) else torch.float32
    network = _load(source, scoring, layout, step_tag, dtype)
    network.module.to(on)
    return network


def _in_fp32(head: nn.Module) -> None:
    """Runs the head in fp32, since logits in bf16 are coarse enough to tie."""
    head.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())


def _load(
    source: ModelSource, scoring: ScoringConfig | None, layout: str | None, step_tag: str | None, dtype: Any
) -> Network:
    if layout not in (None, *LAYOUTS):
        raise InputError(f"There is no layout {layout!r}. Choose one of: {', '.join(LAYOUTS)}.")
    if scoring:
        if layout or step_tag:
            raise InputError(f"{source.name} was trained by prmflow, and knows its layout. Give no layout or step tag.")
        module = _load_strictly(source, AutoModelForTokenClassification, dtype)
        return Network(module, Encoder(source.load(AutoTokenizer), scoring), scoring)

    layout = layout or _guess_layout(source)
    encoder = LAYOUTS[layout](source.load(AutoTokenizer))
    if step_tag:
        encoder = replace(encoder, tag=step_tag)
    if layout in ("qwen", "chat_plus_minus") and not encoder.tokenizer.chat_template:
        raise InputError(f"The layout {layout} needs a chat template, and {source.name} has none. Choose another.")
    note(f"{source.name} has no {SCORING_FILE}. Reading it in the layout {layout}, with the step tag {encoder.tag!r}.")
    if layout == "qwen":
        module = _load_strictly(source, _qwen_class(), dtype, num_labels=2)
    elif layout == "token_classifier":
        module = _load_strictly(source, AutoModelForTokenClassification, dtype)
    else:
        module = _keep_signs(_load_strictly(source, AutoModelForCausalLM, dtype), encoder)
    if module.config.num_labels > 3 or not is_causal(module):
        raise InputError(f"{source.name} is not a decoder with at most three labels. Give a process reward model.")
    return Network(module, encoder, ScoringConfig(aggregation="min"))


def _guess_layout(source: ModelSource) -> str:
    with source.loading():
        config, _ = PreTrainedConfig.get_config_dict(source.location, revision=source.revision)
    architecture = (config.get("architectures") or ["of no stated architecture"])[0]
    for ending, layout in BY_ARCHITECTURE.items():
        if architecture.endswith(ending):
            return layout
    raise InputError(f"{source.name} is {architecture}. Name its layout, if it is one of: {', '.join(LAYOUTS)}.")


def _load_strictly(source: ModelSource, model_class: Any, dtype: torch.dtype, **options: Any) -> Any:
    """Loads a model and refuses missing weights, which transformers would fill with random numbers."""
    module, report = source.load(model_class, dtype=dtype, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{source.name} lacks the weights {', '.join(missing[:3])}. Check its layout.")
    return module.eval()


def _keep_signs(module: Any, layout: PlusMinus | ChatPlusMinus) -> Any:
    """Cuts the language model's head down to two rows, which makes it a classifier."""
    rows = [layout.tokenizer.encode(sign, add_special_tokens=False)[-1] for sign in layout.signs]
    whole = module.get_output_embeddings()
    head = nn.Linear(whole.in_features, 2, whole.bias is not None, device=module.device, dtype=module.dtype)
    head.load_state_dict({name: weights[rows] for name, weights in whole.state_dict().items()})
    module.set_output_embeddings(head)
    module.config.num_labels = 2
    return module


def _qwen_class() -> Any:
    from transformers import Qwen2ForTokenClassification

    class TwoLayerHead(Qwen2ForTokenClassification):
        def __init__(self, config: Any) -> None:
            super().__init__(config)  # type: ignore[no-untyped-call]
            size = config.hidden_size
            self.add_module("score", nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, 2)))

    return TwoLayerHead


def load_folder(folder: Path, *, fast: bool = False) -> Network:
    return load_network(ModelSource(str(folder), "main", "the model"), fast=fast)
