"""What prmflow assumes of private interfaces, checked against the installed torch and transformers."""

import platform

import pytest
import torch
from transformers import AutoConfig

from prmflow.hardware import devices
from prmflow.hardware.int8 import Int8Linear
from prmflow.model.attention import obstacle_to_sharing
from support.tiny import tiny_language_model

needs_onednn = pytest.mark.skipif(
    platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN on an x86 CPU"
)


@needs_onednn
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_weight_gives_the_product_of_a_plain_one(dtype):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 kernels for this CPU")
    x, weight, bias = (torch.randint(-2, 3, shape).to(dtype) for shape in [(2, 3, 16), (8, 16), (8,)])
    layer = torch.nn.Linear(16, 8, dtype=dtype).requires_grad_(False)
    layer.load_state_dict({"weight": weight, "bias": bias})
    torch.testing.assert_close(devices.PrepackedLinear(layer)(x), x @ weight.T + bias)


@needs_onednn
def test_the_int8_product_applies_the_zero_point_and_each_rows_scale():
    # An odd width is not rotated, and signs are quantised exactly.
    x, signs = (torch.randint(2, shape) * 2.0 - 1 for shape in [(2, 3, 15), (8, 15)])
    layer = torch.nn.Linear(15, 8).requires_grad_(False)
    layer.weight.copy_(signs * torch.arange(1.0, 9.0)[:, None] / 4)
    torch.testing.assert_close(Int8Linear(layer)(x), layer(x))


@pytest.mark.parametrize(
    ("model_type", "shares"),
    [
        ("llama", True),
        ("qwen3", True),
        ("bloom", False),
        ("mamba", False),
        ("jamba", False),
        ("recurrent_gemma", False),
    ],
)
def test_transformers_says_which_models_can_share_prefixes(model_type, shares):
    """Its attributes are read with a default, so a new name would change the answer without an error."""
    assert (obstacle_to_sharing(AutoConfig.for_model(model_type), 10) is None) == shares


def test_transformers_keeps_the_attention_in_use_where_prmflow_sets_it():
    model = tiny_language_model()
    model.set_attn_implementation("eager")
    assert model.config._attn_implementation == "eager"
