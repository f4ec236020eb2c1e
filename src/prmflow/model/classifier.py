"""A language model's body under a linear head, whether or not transformers has a token classifier for its family."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cache
from typing import Any, cast

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModel,
    PreTrainedModel,
)
from transformers.integrations import deepspeed
from transformers.modeling_layers import GenericForTokenClassification
from transformers.modeling_outputs import TokenClassifierOutput
from transformers.utils import logging

from prmflow.config.hub import ModelSource
from prmflow.core.errors import InputError


def open_classifier(source: ModelSource, dtype: Any, **options: Any) -> Any:
    """A saved classifier. Weights that it lacks, or that would be dropped, are refused."""
    return load_whole(source, _classifier_class(source.load(AutoConfig).__class__), dtype=dtype, **options)


def load_whole(source: ModelSource, kind: Any, **options: Any) -> Any:
    """transformers would fill a missing weight with random numbers, and pass over a head that it does not expect."""
    with _without_zero3(), without_load_report():
        network, report = source.load(kind, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    if missing := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise InputError(f"{source.name} lacks the weights {', '.join(missing[:3])}. Check its layout.")
    known = (network.base_model_prefix, "lm_head", *(["score"] if hasattr(network, "classifier") else []))
    if dropped := sorted(name for name in report["unexpected_keys"] if not name.startswith(known)):
        raise InputError(f"{source.name} has the weights {dropped[0]}, which would be dropped. Check its layout.")
    return network.eval()


def open_body(source: ModelSource, config: Any, dtype: Any) -> Any:
    """The model without any head. Inside `loading_in_shards`, it is sharded."""
    with without_load_report():
        body, report = source.load(AutoModel, config=config, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{source.name} lacks the weights {', '.join(missing[:3])}. Check {source.parameter}.")
    return body


def empty_body(config: Any) -> Any:
    """The model's layers with no weights, or None if transformers cannot build them."""
    with suppress(ValueError, ImportError), _without_zero3(), without_load_report(), torch.device("meta"):
        return AutoModel.from_config(deepcopy(config))
    return None


def with_head(body: Any, outputs: Sequence[str], has_bias: bool = False) -> Any:
    """`body` as a token classifier with a head of zeros. It keeps a vision tower only if the stock class needs one."""
    name = body.name_or_path
    if type(body.config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING and body.config.sub_configs.get("text_config"):
        body = body.get_decoder().base_model
    config = body.config
    config.update({"classifier_dropout": 0.0, "token_classification_bias": has_bias, "name_or_path": name})
    config.update({"id2label": dict(enumerate(outputs)), "label2id": {each: outputs.index(each) for each in outputs}})
    # These are no rivals, so a server that applies the activation must not take a softmax over them.
    config.problem_type = "multi_label_classification" if outputs[0] == "positive" and outputs[1:] else None
    with _without_zero3(), torch.device("meta"):
        network = _classifier_class(config.__class__)(config)
    setattr(network, network.base_model_prefix, body)
    for parameter in head_of(network).to_empty(device=body.device).to(body.dtype).parameters():
        nn.init.zeros_(parameter)
    return network


def head_of(network: Any) -> Any:
    return network.score if hasattr(network, "score") else network.classifier


def blocks_of(body: Any) -> Any:
    """The list of the decoder's layers, whatever its name."""
    count = body.config.get_text_config().num_hidden_layers
    lists = (each for each in body.get_decoder().children() if isinstance(each, nn.ModuleList))
    return next((each for each in lists if len(each) == count), None)


def stored_head(source: ModelSource) -> dict[str, Tensor]:
    """The `weight` and any `bias` of a saved classifier's head. No other weights are read."""
    files, head = source.weight_files(), {}
    name = "classifier" if "classifier.weight" in files else "score"
    for part in ("weight", "bias"):
        if file := files.get(f"{name}.{part}"):
            with source.loading(), safe_open(source.file(file), "pt") as weights:
                head[part] = weights.get_tensor(f"{name}.{part}").float()
    if not head:
        raise InputError(f"{source.name} lacks the weights of its head. Restore it from where it came from.")
    return head


def is_causal(network: Any) -> bool:
    """Whether it is a decoder alone, in which no token sees a later one. Its weights may be on the meta device."""
    decoder = network.get_decoder()
    kind = type(decoder.config)
    if hasattr(network.base_model, "encoder") or kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    stated = [module.is_causal for module in decoder.modules() if hasattr(module, "is_causal")]
    # Recurrent models have no attention to state it, and some old encoders do not.
    return any(stated) if stated else kind not in MODEL_FOR_MASKED_LM_MAPPING


def logit_scale(config: Any) -> float:
    """What a language model multiplies its head's outputs by. Granite and Cohere each have a name for it."""
    config = config.get_text_config()
    return float((getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1))


@cache
def _classifier_class(config_class: Any) -> Any:
    """The stock class, or else one built and named as transformers does, so that vLLM knows the checkpoint."""
    if config_class in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        return MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[config_class]
    if config_class not in MODEL_FOR_CAUSAL_LM_MAPPING or config_class not in MODEL_MAPPING:
        raise InputError(f"A {config_class.model_type} model cannot score steps. Choose a decoder-only language model.")
    body, language_model = cast(Any, (MODEL_MAPPING[config_class], MODEL_FOR_CAUSAL_LM_MAPPING[config_class]))
    family = next(each for each in body.__mro__[1:] if issubclass(each, PreTrainedModel))
    name = language_model.__name__.removesuffix("ForCausalLM") + "ForTokenClassification"
    # transformers reads the source of a class's module to learn whether its attention can be replaced.
    fields = {"config_class": config_class, "base_model_prefix": body.base_model_prefix, "__module__": body.__module__}
    return type(name, (GenericForTokenClassification, family), fields | {"forward": _forward})


def _forward(network: Any, input_ids: Tensor, **inputs: Any) -> TokenClassifierOutput:
    """The stock one expects attentions, which a recurrent model has none of."""
    return TokenClassifierOutput(logits=network.score(network.base_model(input_ids, **inputs).last_hidden_state))


@contextmanager
def _without_zero3() -> Iterator[None]:
    """Once a trainer has turned ZeRO-3 on, transformers shards every model that is loaded, and leaves it unusable."""
    # There is no public way to get the config back. tests/serving/test_beside_trainers.py checks this one.
    reference, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = reference


@contextmanager
def without_load_report() -> Iterator[None]:
    """Hides transformers' warnings about weights, where the caller checks its report."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
