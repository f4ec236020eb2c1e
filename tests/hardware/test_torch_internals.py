"""What prmflow assumes of private interfaces, checked against the installed torch and transformers."""

import platform

import pytest
import torch
from transformers import AutoConfig

from prmflow.hardware import devices
from prmflow.model.attention import obstacle_to_sharing
from support.tiny import tiny_language_model

needs_onednn = pytest.mark.skipif(
    platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN on an x86 CPU"
)


@needs_onednn
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_weight_gives_the_product_of_a_plain_one(dtype):
    if dtype == torch.bfloat16 and not devices.has_bf16_kernels():
        pytest.skip("oneDNN has no bf16 kernels for this CPU")
    x, weight, bias = (torch.randint(-2, 3, shape).to(dtype) for shape in [(2, 3, 16), (8, 16), (8,)])
    found = devices.packed_linear(x, devices.pack_weight(weight), bias)
    torch.testing.assert_close(found, x @ weight.T + bias)


@needs_onednn
def test_the_int8_product_applies_the_zero_point_and_each_rows_scale():
    x, weight = torch.randint(256, (2, 3, 16), dtype=torch.uint8), torch.randint(-64, 65, (8, 16), dtype=torch.int8)
    scales = torch.arange(1.0, 9.0) / 4
    found = devices.int8_linear(x, 128, devices.pack_int8_weight(weight, scales), torch.float32)
    torch.testing.assert_close(found, (x.float() - 128) @ weight.float().T * scales)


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
