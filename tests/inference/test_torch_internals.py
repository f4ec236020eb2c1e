"""What prmflow assumes of private interfaces, checked against the installed torch and transformers."""

import platform

import pytest
import torch
from transformers import PreTrainedModel

from prmflow.inference import torch_internals
from support.tiny import tiny_language_model

needs_onednn = pytest.mark.skipif(
    platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN on an x86 CPU"
)


@needs_onednn
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_weight_gives_the_product_of_a_plain_one(dtype):
    if dtype == torch.bfloat16 and not torch_internals.has_bf16_kernels():
        pytest.skip("oneDNN has no bf16 kernels for this CPU")
    x, weight, bias = (torch.randint(-2, 3, shape).to(dtype) for shape in [(2, 3, 16), (8, 16), (8,)])
    found = torch_internals.packed_linear(x, torch_internals.pack_weight(weight), bias)
    torch.testing.assert_close(found, x @ weight.T + bias)


@needs_onednn
def test_the_int8_product_applies_the_zero_point_and_each_rows_scale():
    x, weight = torch.randint(256, (2, 3, 16), dtype=torch.uint8), torch.randint(-64, 65, (8, 16), dtype=torch.int8)
    scales = torch.arange(1.0, 9.0) / 4
    found = torch_internals.int8_linear(x, 128, torch_internals.pack_int8_weight(weight, scales), torch.float32)
    torch.testing.assert_close(found, (x.float() - 128) @ weight.float().T * scales)


def test_transformers_has_the_attributes_that_attention_reads():
    """They are read with a default, so a new name would change the answer without an error."""
    for name in ("_is_stateful", "_supports_sdpa", "_supports_attention_backend"):
        assert isinstance(getattr(PreTrainedModel, name), bool)
    model = tiny_language_model()
    model.set_attn_implementation("eager")
    assert model.config._attn_implementation == "eager"
