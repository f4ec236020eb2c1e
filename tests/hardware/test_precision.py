import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from prmflow import InputError, RewardModel
from prmflow.config.params import Params
from prmflow.hardware import devices
from prmflow.hardware.int8 import Int8Linear
from prmflow.model.network import NotANumberError
from prmflow.model.scores import ScoringConfig
from prmflow.workspace import estimate
from support.tiny import tiny_classifier, tiny_language_model

SOLUTION = ("What is 2 + 3?", ["2 + 3 = 5.", "The answer is 5."])

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or torch.cpu.get_capabilities()["architecture"] != "x86_64", reason="needs an x86 CPU"
)


@pytest.mark.parametrize("width", [256, 96])
def test_int8_stays_near_fp32_where_inputs_have_outliers_and_in_any_batch(width):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(width, 48), torch.randn(2, 9, width)
    inputs[..., 3] *= 60
    inputs[0, 0] *= 1000
    inputs[0, 1] = 0
    with torch.inference_mode():
        expected, quantised = layer(inputs), Int8Linear(layer)
        errors = (quantised(inputs) - expected).norm(dim=2) / expected.norm(dim=2)
        assert 0 < errors.max() < 0.08
        torch.testing.assert_close(quantised(inputs[1, :2]), quantised(inputs)[1, :2], atol=0.02, rtol=0)


def printed_on_avx2(program):
    # oneDNN reads this limit once, at its start.
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


CLIPPING_LAYER = """
import torch
from prmflow.hardware.int8 import Int8Linear

torch.cpu.get_capabilities = lambda: {"avx2": True}
layer, inputs = torch.nn.Linear(64, 8, bias=False), torch.eye(64)[:1]
layer.weight.data = inputs.repeat(8, 1)
with torch.inference_mode():
    print(Int8Linear(layer)(inputs).min().item())
"""


def test_int8_does_not_clip_the_largest_products_without_vnni():
    # After the rotation, every input and weight is the largest.
    assert printed_on_avx2(CLIPPING_LAYER) == pytest.approx(1, abs=0.001)


BF16_LAYER = """
import torch
from prmflow.hardware.devices import speed_up

body = torch.nn.Sequential(torch.nn.Linear(64, 1, bias=False, dtype=torch.bfloat16))
torch.nn.init.ones_(body[0].weight)
with torch.inference_mode():
    speed_up(body, "bf16")
    print(body(torch.ones(1, 64, dtype=torch.bfloat16)).item())
"""


def test_bf16_runs_where_onednn_has_no_kernel_for_it():
    assert printed_on_avx2(BF16_LAYER) == 64


@pytest.fixture
def folder(tmp_path, tokenizer):
    tiny_classifier(hidden_size=64, initializer_range=0.05).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("kind", ["bf16", "int8"])
def test_a_lower_precision_gives_nearly_the_same_scores(folder, kind):
    ScoringConfig().save(folder)
    exact, own = (RewardModel.load(folder, precision=each).score(*SOLUTION).scores for each in (None, kind))
    assert own == pytest.approx(exact, abs=0.02)
    assert own != pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(
    ("amx", "bf16", "fastest"), [(True, True, "bf16"), (False, True, "int8"), (False, False, "int8")]
)
def test_auto_is_int8_on_x86_without_amx(monkeypatch, amx, bf16, fastest):
    monkeypatch.setattr(devices, "has_amx", lambda: amx)
    monkeypatch.setattr(devices, "has_bf16", lambda _: bf16)
    assert devices.resolved("auto") == fastest


def test_a_model_keeps_its_precision_unless_the_caller_names_one(folder, monkeypatch):
    monkeypatch.setattr(devices, "has_amx", lambda: False)
    ScoringConfig(readout="mean", precision="auto").save(folder)
    own, int8, fp32 = (RewardModel.load(folder, precision=each).score(*SOLUTION) for each in (None, "int8", "fp32"))
    assert own == int8 != fp32
    with pytest.raises(InputError, match=r"fp8.*auto.*bf16.*fp32.*int8"):
        RewardModel.load(folder, precision="fp8")


def test_a_frozen_backbone_is_estimated_at_the_speed_of_its_own_precision(backbone, monkeypatch):
    def seconds(name):
        params = Params(train={"mode": "frozen", "backbone": str(backbone), "precision": name})
        return estimate.model_seconds(estimate.Work(0, 0, 0, 0, trained_tokens=1000, scored_tokens=500), params)

    assert min(seconds("int8")) > 0
    monkeypatch.setattr(estimate, "_measure_flops", {"fp32": 1e9, "int8": 4e9}.get)
    assert seconds("fp32") == pytest.approx([4 * each for each in seconds("int8")])


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *((name, {}) for name in ("llama", "qwen2", "qwen3", "gemma2", "olmo2", "phi3", "gpt2")),
        ("granite", {"attention_multiplier": 0.25}),  # Its default of 1 doubles the effect of rounding.
        ("llama", {"mlp_bias": True}),
        ("llama", {"hidden_act": "gelu"}),
        ("mixtral", {"num_local_experts": 2}),
    ],
)
@torch.inference_mode()
def test_each_family_keeps_its_own_arithmetic_in_int8(model_type, changes):
    model, ids = tiny_language_model(model_type, hidden_size=64, **changes), torch.arange(300)[None]
    for name, weights in model.named_parameters():
        if weights.dim() == 1:  # Norms start as ones and biases as zeros, which would hide their loss.
            weights.add_(torch.randn_like(weights) * (0.1 if "norm" in name else 1))
    expected = model(ids).logits
    devices.speed_up(model, "int8")
    assert 0 < ((model(ids).logits - expected).norm(dim=2) / expected.norm(dim=2)).median() < 0.1


def test_a_decorator_does_not_make_another_norm_pass_for_llamas(monkeypatch):
    for norm in (LlamaRMSNorm, Gemma2RMSNorm):
        monkeypatch.setattr(norm, "forward", torch.no_grad()(norm.forward))
    model, x = nn.Sequential(Gemma2RMSNorm(8)), torch.randn(2, 8)
    expected = model(x)
    devices.speed_up(model, "int8")
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("layer", ["self_attn.q_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.down_proj"])
def test_a_damaged_weight_is_noticed_in_int8(tmp_path, tokenizer, layer):
    network = tiny_classifier()
    network.model.layers[0].get_submodule(layer).weight.data[0, 0] = torch.nan
    network.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ScoringConfig().save(tmp_path)
    with pytest.raises(NotANumberError):
        RewardModel.load(tmp_path, precision="int8").score(*SOLUTION)


ONE_THREAD = """
import torch
from prmflow.hardware.int8 import Int8Linear

Int8Linear(torch.nn.Linear(64, 8))(torch.ones(9, 64))
print(torch.get_num_threads())
"""


def test_int8_needs_no_folder_for_its_kernels_and_takes_no_more_threads_than_torch_was_given():
    # That locator has a folder only if NUMBA_CACHE_DIR names one.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert int(subprocess.check_output([sys.executable, "-c", ONE_THREAD], env=environment)) == 1


ACTIVATED = """
import torch
from prmflow.hardware.kernels import quantize

torch.manual_seed(0)
quantize(torch.randn(256, 1920), 127, True, torch.empty(256, 960, dtype=torch.uint8), scales := torch.ones(256, 1))
print(scales.tolist())
"""


def test_the_process_that_compiles_a_kernel_rounds_as_those_that_load_it(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, later = (subprocess.check_output([sys.executable, "-c", ACTIVATED], env=environment) for _ in range(2))
    assert any(tmp_path.rglob("*.nbc"))
    assert first == later
