"""Making the GPU plan for this machine or a hypothetical one, and checking that a run fits."""

from collections.abc import Collection
from typing import Any

from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.inference.gpus import Gpus, present_gpus
from prmflow.inference.pins import pinned
from prmflow.inference.shape import ModelShape
from prmflow.pipeline.needs import local_models
from prmflow.pipeline.plan import Plan
from prmflow.planning.published import MODELS, published_config
from prmflow.planning.serving import VllmLayout
from prmflow.reward.protocol import Backend


def local_plan(params: Params) -> Plan:
    gpus, is_native = present_gpus(), True
    if gpus.count:
        from prmflow.inference.hardware import has_bf16

        is_native = has_bf16()
    return Plan(params, gpus, lambda source: ModelShape.of_source(pinned(source)), is_native)


def plan_for_named(params: Params, gpus: Gpus) -> Plan:
    """The plan for hypothetical GPUs. Uses published sizes for a model that cannot be downloaded."""
    shapes = {}
    for source in local_models(params):
        try:
            shapes[source] = ModelShape.of_source(pinned(source))
        except InputError:
            if source.name not in MODELS:
                raise
            if source.name not in {each.name for each in shapes}:
                note(f"{source.name} is out of reach, so it is not pinned, and the plan goes by its published sizes.")
            shapes[source] = ModelShape.of_config(published_config(source.name))
    return Plan(params, gpus, shapes.get)


def serving_beside(backend: Backend, params: Params) -> VllmLayout | None:
    """Lays out a policy's server to leave room for a command's reward model, which is loaded on the first GPU."""
    if not present_gpus().count:
        return None
    import torch

    from prmflow.reward.backends.local import LocalBackend
    from prmflow.reward.backends.vllm import VllmBackend

    if isinstance(backend, VllmBackend) and params.runtime.engine == "vllm" and not params.runtime.urls:
        raise InputError(
            "The policy's vLLM needs the GPUs that --engine vllm holds. Leave that out, or set runtime.urls."
        )
    if not isinstance(backend, LocalBackend):
        return None
    network: Any = getattr(backend.model, "network", backend.model)
    module = network.module
    colocation = local_plan(params).colocation([ModelShape.of_model(module)])
    if colocation.placement.is_on_cpu:
        note("The reward model moves to the CPU, since the policy needs the GPUs.")
        module.cpu()
        torch.cuda.empty_cache()
    return colocation.serving


def refusals(params: Params, stale: Collection[str]) -> list[str]:
    """Why the work that the `stale` stages lead to would not fit the GPUs."""
    if not (plan := local_plan(params)).gpus.count:
        return []
    return list(dict.fromkeys(str(each) for _, each in plan.findings(stale) if isinstance(each, InputError)))


def check_fit(params: Params, stale: Collection[str]) -> None:
    if reasons := refusals(params, stale):
        raise InputError("\n".join(reasons))
