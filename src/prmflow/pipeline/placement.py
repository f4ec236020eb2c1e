"""The plan for this machine, or for one that is named."""

from collections.abc import Collection, Iterable
from typing import Any

from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.inference.gpus import Gpus, present_gpus
from prmflow.inference.pins import pinned
from prmflow.inference.shape import Shape
from prmflow.inference.source import ModelSource
from prmflow.pipeline.plan import Plan
from prmflow.planning.published import MODELS, published_config
from prmflow.planning.serving import Serving
from prmflow.reward.protocol import Backend


def local_plan(params: Params) -> Plan:
    gpus, is_native = present_gpus(), True
    if gpus.count:
        from prmflow.inference.hardware import has_bf16

        is_native = has_bf16()
    return Plan(params, gpus, lambda source: Shape.of_source(pinned(source)), is_native)


def plan_for_named(params: Params, gpus: Gpus, sources: Iterable[ModelSource]) -> Plan:
    """For cards that need not be here, and so for models that may be out of reach."""
    shapes = {}
    for source in sources:
        try:
            shapes[source] = Shape.of_source(pinned(source))
        except InputError:
            if source.name not in MODELS:
                raise
            if source.name not in {each.name for each in shapes}:
                note(f"{source.name} is out of reach, so it is not pinned, and the plan goes by its published sizes.")
            shapes[source] = Shape.of_config(published_config(source.name))
    return Plan(params, gpus, shapes.get)


def serving_beside(backend: Backend, params: Params) -> Serving | None:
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
    sharing = local_plan(params).sharing([Shape.of_model(module)])
    if sharing.places.is_on_cpu:
        note("The reward model moves to the CPU, since the policy needs the GPUs.")
        module.cpu()
        torch.cuda.empty_cache()
    return sharing.serving


def refusals(params: Params, stale: Collection[str]) -> list[str]:
    """Why the work that the `stale` stages lead to would not fit the cards."""
    if not (plan := local_plan(params)).gpus.count:
        return []
    return list(dict.fromkeys(str(each) for _, each in plan.findings(stale) if isinstance(each, InputError)))


def check_fit(params: Params, stale: Collection[str]) -> None:
    if reasons := refusals(params, stale):
        raise InputError("\n".join(reasons))
