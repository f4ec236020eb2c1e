import re
import shlex
from dataclasses import replace
from functools import cache

import pytest

from prmflow.config.document import assign, list_presets, load_preset, validate
from prmflow.core.errors import InputError
from prmflow.hardware.gpus import GB, Gpus
from prmflow.hardware.shape import ModelShape, published_config
from prmflow.workspace.gpu_plan import Plan

MACHINES = ("1x24GB", "1x80GB", "8x80GB")
OFFLOADED, ALL_OFFLOADED = "ZeRO-3 optimizer", "ZeRO-3 all"
TRAINING = {
    "gsm8k": (OFFLOADED, "ZeRO-2", "ZeRO-2"),
    "math": (OFFLOADED, OFFLOADED, "ZeRO-2"),
    "hgs": (ALL_OFFLOADED, OFFLOADED, "ZeRO-2"),
    "verify": (OFFLOADED, OFFLOADED, "ZeRO-2"),
    "step-reward": (OFFLOADED, OFFLOADED, "ZeRO-2"),
    "omegaprm": (ALL_OFFLOADED, OFFLOADED, OFFLOADED),
}


@cache
def shape_named(name):
    return ModelShape.of_config(published_config(name))


def plan_for(preset, gpus, *assignments):
    document = load_preset(preset)
    for assignment in assignments:
        assign(document, assignment)
    return Plan(
        validate(document), Gpus.named(gpus) if isinstance(gpus, str) else gpus, lambda source: shape_named(source.name)
    )


def refused(plan):
    return {name: str(each) for name, each in plan.findings() if isinstance(each, InputError)}


def remedy_in(message):
    return shlex.split(re.search(r"`(--set .*?)`", message)[1])[1::2]


def zero_in(plan):
    """ZeRO's stage, and what is offloaded."""
    return " ".join(re.findall(r"\b(ZeRO-\d|optimizer|all)\b", dict(plan.findings())["training"]))


def gpus_in(plan, work):
    """The first and the last."""
    return list(map(int, re.findall(r"\d+", dict(plan.findings())[work])[:2]))


def search_of(plan):
    return plan.colocation([shape_named(plan.params.train.backbone).as_reward_model()])


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen/Qwen2.5-7B", 7.62),
        ("google/gemma-2-27b-it", 27.23),
        ("Qwen/Qwen2.5-1.5B-Instruct", 1.54),
        ("meta-llama/Meta-Llama-3-8B-Instruct", 8.03),
        ("deepseek-ai/deepseek-math-7b-base", 6.91),
    ],
)
def test_weights_are_counted_from_the_config(name, billions):
    assert shape_named(name).weights / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize("gpus", MACHINES)
@pytest.mark.parametrize("preset", list_presets())
def test_every_preset_fits_but_a_27b_model_on_24_gb(preset, gpus):
    plan = plan_for(preset, gpus)
    assert set(refused(plan)) == ({"sampling", "scoring"} if (preset, gpus) == ("omegaprm", "1x24GB") else set())
    if preset in TRAINING:
        assert zero_in(plan) == TRAINING[preset][MACHINES.index(gpus)]


@pytest.mark.parametrize("preset", TRAINING)
def test_all_of_eight_gpus_sample_train_and_score(preset):
    plan = plan_for(preset, "8x80GB")
    serving = plan.serving()
    assert (serving.devices, serving.tensor) == (range(8), 2 if preset == "omegaprm" else 1)
    assert f"--data-parallel-size={8 // serving.tensor}" in serving.flags
    assert gpus_in(plan, "training") == gpus_in(plan, "scoring") == [0, 7]


def test_a_search_has_gpus_of_its_own_or_a_share_or_the_cpu():
    small, large, many = (search_of(plan_for("math", gpus)) for gpus in MACHINES)
    assert (small.placement.is_on_cpu, small.serving.share) == (True, 0.9)
    assert (large.placement.devices, large.serving.devices) == (range(1), range(1))
    scorer_bytes = 2 * shape_named("Qwen/Qwen2.5-Math-7B-Instruct").body + large.placement.cache_bytes
    assert 0.4 < large.serving.share < 0.9 - scorer_bytes / (80 * GB)
    assert (many.placement.devices, many.serving.devices, many.serving.replicas) == (range(2), range(2, 8), 6)


def test_a_teacher_gets_every_gpu_when_no_policy_samples():
    plan = plan_for("verify", "8x80GB", "generate.samples.train=8", "annotate.select.method=all")
    assert (plan.annotating().placement.devices, plan.annotating().serving) == (range(8), None)


@pytest.mark.parametrize(
    ("flags", "added"),
    [
        ("-tp 2", ("--data-parallel-size=4", "--gpu-memory-utilization=0.9")),
        ("--data_parallel_size=2 --gpu-memory-utilization 0.5", ()),
    ],
)
def test_the_flags_of_the_command_win(flags, added):
    assert plan_for("math", "8x80GB", f"runtime.vllm_command=vllm serve {flags}").serving().flags == added


def test_a_command_that_chooses_its_gpus_is_left_alone():
    assert plan_for("math", "8x80GB", "runtime.vllm_command=env CUDA_VISIBLE_DEVICES=3 vllm serve").serving() is None


def test_a_context_that_the_cache_cannot_hold_is_shortened():
    asked = ("policy.model=Qwen/Qwen2.5-7B",)
    assert "--max-model-len=auto" in plan_for("math", "1x24GB", *asked).serving().flags
    assert "--max-model-len=auto" not in plan_for("math", "1x80GB", *asked).serving().flags


@pytest.mark.parametrize(
    ("setting", "last_gpu", "zero"),
    [
        ("train.zero_stage=3", 7, "ZeRO-3"),
        ("runtime.offload=all", 7, ALL_OFFLOADED),
        ("runtime.processes=4", 3, "ZeRO-2"),
    ],
)
def test_stated_training_settings_win(setting, last_gpu, zero):
    plan = plan_for("math", "8x80GB", setting)
    assert (gpus_in(plan, "training"), zero_in(plan)) == ([0, last_gpu], zero)


@pytest.mark.parametrize(
    ("preset", "gpus", "settings", "remedy"),
    [
        ("math", "1x80GB", ["train.zero_stage=2"], ["train.zero_stage=auto"]),
        ("math", "1x80GB", ["runtime.offload=none"], ["runtime.offload=auto"]),
        ("math", "1x24GB", ["train.gradient_checkpointing=false"], ["train.gradient_checkpointing=true"]),
        ("math", replace(Gpus.named("1x80GB"), host_memory=64 * GB), [], ["train.lora_rank=16"]),
        ("math", "1x80GB", ["runtime.vllm_command=vllm serve -tp 2"], ["runtime.vllm_command=vllm serve"]),
        ("verify", "1x18GB", [], ["runtime.vllm_command=vllm serve --quantization fp8"]),
    ],
)
def test_a_refusal_names_a_setting_that_fits(preset, gpus, settings, remedy):
    first, *_ = refused(plan_for(preset, gpus, *settings)).values()
    assert remedy_in(first) == remedy
    assert not refused(plan_for(preset, gpus, *settings, *remedy))


def test_only_work_that_is_due_is_refused():
    plan = plan_for("math", "1x80GB", "train.zero_stage=2")
    assert list(dict(plan.findings(["search"]))) == ["search"]
    assert list(dict(plan.findings(["generate@test"]))) == ["sampling", "scoring", "search"]


@pytest.mark.parametrize("name", ["8", "0x80GB", "8x", "8x80MB", "eight"])
def test_gpus_that_are_named_wrongly_are_refused(name):
    with pytest.raises(InputError, match=r"--gpus.*8x80GB"):
        Gpus.named(name)
