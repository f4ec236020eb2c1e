"""What a run does about GPUs, on a machine that only seems to have them."""

import asyncio
import json
import os
import re
import shlex
import sys
from contextlib import ExitStack

import pytest
import torch

from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT
from prmflow.hardware import gpus
from prmflow.hardware.gpus import Gpus, present_gpus
from prmflow.hardware.shape import published_config
from prmflow.workspace import gpu_plan
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_sampler
from support.commands import in_process, prmflow
from support.small import configure


@pytest.fixture
def idle_gpu(tmp_path, monkeypatch):
    """A driver that lists a GPU, beside a torch that has none."""
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100, 535.104'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    gpus.unusable_gpu.cache_clear()
    yield
    gpus.unusable_gpu.cache_clear()


@pytest.fixture(scope="module")
def math_workspace(tmp_path_factory, tokenizer):
    """With the real models' configs, and none of their weights."""
    folder = tmp_path_factory.mktemp("planned")
    in_process("init", "prm", "--preset", "math", cwd=folder)
    for name, model in (("policy", "Qwen/Qwen2.5-7B-Instruct"), ("backbone", "Qwen/Qwen2.5-Math-7B-Instruct")):
        published_config(model).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    configure(Workspace(folder / "prm"), policy__model=folder / "policy", train__backbone=folder / "backbone")
    return folder / "prm"


def numbers_of(work, plan):
    return list(map(int, re.findall(r"\d+", re.search(rf"(?m)^ok +{work} .*", plan)[0])))


def test_a_gpu_that_torch_cannot_use_is_an_error_unless_it_is_hidden(idle_gpu, monkeypatch):
    with pytest.raises(InputError, match=r'NVIDIA A100.*535\.104.*CUDA_VISIBLE_DEVICES=""'):
        present_gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    gpus.unusable_gpu.cache_clear()
    assert present_gpus().count == 0


@pytest.mark.parametrize(
    ("built", "device", "runs"),
    [
        (["sm_75", "sm_80", "sm_90"], (8, 6), True),
        (["sm_75", "sm_80", "sm_90"], (7, 0), False),
        (["sm_80", "sm_90"], (12, 0), False),
        (["sm_80", "compute_90"], (12, 0), True),
    ],
)
def test_a_build_of_torch_must_have_kernels_for_the_gpu(built, device, runs):
    assert gpus._has_kernels(built, device) == runs


def test_doctor_plans_for_gpus_that_are_not_there_and_changes_nothing(math_workspace):
    before = (math_workspace / "params.yaml").read_bytes()
    plan = in_process("doctor", "--gpus", "8x80GB", cwd=math_workspace)
    assert numbers_of("sampling", plan)[:4] == [0, 7, 8, 1], "GPUs 0 to 7, and 8 replicas on 1 each"
    assert numbers_of("search", plan)[:4] == [0, 1, 2, 7], "the scorer's GPUs, and the policy's"
    assert "ZeRO-3" in in_process("doctor", "--gpus", "8x80GB", "--set", "train.zero_stage=3", cwd=math_workspace)
    assert (math_workspace / "params.yaml").read_bytes() == before
    with pytest.raises(InputError, match="12 GB"):
        in_process("doctor", "--gpus", "1x12GB", cwd=math_workspace)


def test_a_preset_is_planned_with_no_network_and_another_model_is_not(tmp_path):
    in_process("init", "prm", "--preset", "omegaprm", cwd=tmp_path)
    plan = in_process("doctor", "--gpus", "8x80GB", cwd=tmp_path / "prm")
    assert numbers_of("sampling", plan)[2:4] == [4, 2], "4 replicas on 2 GPUs each"
    configure(Workspace(tmp_path / "prm"), policy__model="nobody/nothing")
    with pytest.raises(InputError, match=r"nobody/nothing.*policy\.model"):
        in_process("doctor", "--gpus", "8x80GB", cwd=tmp_path / "prm")


def test_a_run_that_cannot_fit_is_refused_before_any_stage(math_workspace, monkeypatch):
    from prmflow.flows import retrain

    monkeypatch.setattr(gpu_plan, "present_gpus", lambda: Gpus(1, 80 * 10**9, 64 * 10**9))
    monkeypatch.setattr("prmflow.hardware.devices.has_bf16", lambda: True)
    live = retrain.LiveRun(workspace := Workspace(math_workspace))
    with pytest.raises(InputError, match=r"\b64\b.*--set train\.lora_rank=16"), ExitStack() as stack:
        retrain._retrain(workspace, live, stack)
    live.discard()
    assert not (math_workspace / "outputs").exists()


def test_the_server_is_started_as_planned_on_the_gpus_that_are_visible(backbone, tmp_path, monkeypatch):
    async def sample():
        async with open_sampler(Params(policy={"model": backbone}, runtime=runtime)) as policy:
            await policy.sample(Problem("2 + 3?", "5"), ROOT, range(1))

    record = "import json, os, sys; json.dump([os.environ['CUDA_VISIBLE_DEVICES'], *sys.argv], open('started', 'w'))"
    runtime = {"engine": "vllm", "vllm_command": shlex.join([sys.executable, "-c", record, "serve"])}
    monkeypatch.setattr("prmflow.sampling.engines.present_gpus", lambda: Gpus.named("2x80GB"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RunError, match=r"status 0.*runtime\.vllm_command"):
        asyncio.run(sample())
    visible, *words = json.loads((tmp_path / "started").read_text())
    assert visible == "5,7"
    assert {"--data-parallel-size=2", "--gpu-memory-utilization=0.9"} <= set(words)


def test_the_self_test_passes_with_no_workspace(tmp_path):
    lines = prmflow("doctor", "--test", cwd=tmp_path).stdout.splitlines()
    passed = [line.split()[1] for line in lines if line.startswith("ok") and line.endswith("tokens/s")]
    assert passed == ["attention", "training", "sampling", "scoring"]
    assert list(tmp_path.iterdir()) == []


def test_the_self_test_sees_a_wrong_attention(tmp_path, monkeypatch):
    from prmflow.config.params import RuntimeParams
    from prmflow.model import attention
    from prmflow.workspace.self_test import SelfTest

    monkeypatch.setattr(attention, "blocking", lambda blocked, dtype: torch.zeros_like(blocked, dtype=dtype))
    with pytest.raises(RunError, match=r"\d%"):
        SelfTest(RuntimeParams(), tmp_path).attention()
