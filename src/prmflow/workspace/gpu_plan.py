"""How each part of a run uses the GPUs, here or on a supposed machine. It is never stored, so no stage goes stale."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from prmflow.annotators.annotator import get_annotator
from prmflow.config.hub import ModelSource, backbone_source, pinned, policy_source
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.hardware.gpus import GB, Gpus, present_gpus
from prmflow.hardware.layout import (
    Colocation,
    TrainingPlan,
    VllmLayout,
    gpus_named,
    local_ranks,
    plan_colocation,
    plan_scoring,
    plan_serving,
)
from prmflow.hardware.memory import CUDA_BYTES, scoring_bytes
from prmflow.hardware.shape import MODELS, ModelShape, published_config
from prmflow.model.scores import Backend
from prmflow.workspace.needs import labeller_sources, local_models, needs_policy, running_backbone, runs_searches

BEFORE_TRAINING = {"prepare", "generate@train", "annotate", "train"}


@dataclass(frozen=True)
class Plan:
    params: Params
    gpus: Gpus
    shape_of: Callable[[ModelSource], ModelShape | None] = ModelShape.of_source
    has_bf16: bool = True

    def serving(self) -> VllmLayout | None:
        params = self.params
        return plan_serving(self._policy, params.policy, params.runtime, self.gpus) if self.gpus.count else None

    def annotating(self) -> Colocation:
        shapes = map(self.shape_of, labeller_sources(self.params).values()) if self.gpus.count else ()
        return self.colocation(list(filter(None, shapes)), get_annotator(self.params.annotate).needs_rollouts)

    def searching(self, model: ModelSource) -> Colocation:
        """The placement for a search. `model` is the pipeline's own output, so it is not pinned."""
        shape = ModelShape.of_source(model) if self.gpus.count else None
        return self.colocation([shape.as_reward_model()] if shape else [])

    def colocation(self, scorers: list[ModelShape], samples: bool = True) -> Colocation:
        params, weight_bytes = self.params, 2 if self.has_bf16 else 4
        samples = samples and not params.runtime.urls
        policy = self._policy if samples and self.gpus.count else None
        return plan_colocation(scorers, weight_bytes, policy, params.policy, params.runtime, self.gpus, samples)

    def findings(self, stale: Collection[str] = BEFORE_TRAINING) -> Iterator[tuple[str, str | InputError]]:
        """For each kind of work that the `stale` stages lead to: how it will run, or why it cannot."""
        params, stale = self.params, set(stale)
        works: dict[str, tuple[object, Callable[[], str]]] = {
            "sampling": (needs_policy(params) and stale - {"train", "evaluate", "search"}, self._sampling),
            "labelling": (labeller_sources(params) and stale & (BEFORE_TRAINING - {"train"}), self._labelling),
            "training": (stale & BEFORE_TRAINING, self._training),
            "scoring": (stale - {"search"}, self._scoring),
            "search": (runs_searches(params) and stale - {"evaluate"}, self._search),
        }
        for name, (is_due, describe) in works.items():
            try:
                if is_due:
                    yield name, describe()
            except InputError as refusal:
                yield name, refusal

    @cached_property
    def _policy(self) -> ModelShape | None:
        return self.shape_of(policy_source(self.params.policy))

    @cached_property
    def _backbone(self) -> ModelShape:
        train = running_backbone(self.params.train)
        if (shape := self.shape_of(backbone_source(train))) is None:
            raise InputError(f"transformers has no language model like {train.backbone}. Check train.backbone.")
        return shape.cut(max(train.frozen.depths)) if train.mode == "frozen" else shape

    def _sampling(self) -> str:
        runtime, gpus = self.params.runtime, self.gpus
        if runtime.urls:
            return "the servers in runtime.urls"
        if runtime.engine == "vllm":
            return str(self.serving() or "vLLM, as runtime.vllm_command places it")
        if self._policy and (need := scoring_bytes(self._policy, 2, 1024) + CUDA_BYTES) > gpus.memory:
            raise InputError(
                f"The embedded engine holds {self.params.policy.model} on one GPU, which needs about {need / GB:.0f} "
                f"GB, and there are {gpus}. Set runtime.engine to vllm, or policy.model to a smaller model."
            )
        return "the embedded engine on GPU 0" + ("; runtime.engine: vllm would use every GPU" if gpus.count > 1 else "")

    def _labelling(self) -> str:
        return _described(self.annotating())

    def _training(self) -> str:
        params, runtime = self.params.train, self.params.runtime
        if runtime.launcher:
            return "on the nodes of runtime.launcher, which choose ZeRO's stage and offload as they start"
        if params.mode == "frozen":
            return f"a head on the frozen backbone's features, from {self._scoring()}"
        ranks = local_ranks(runtime.processes, self.gpus)
        training = TrainingPlan(self._backbone, params, runtime.offload, self.gpus, ranks, self.has_bf16)
        need = training.need(zero := training.plan())
        host = f", and {training.host_bytes(need) / GB:.0f} GB of the machine's memory" if need.host else ""
        return f"{gpus_named(range(ranks))} under {zero}: about {need.device / GB:.0f} GB a GPU{host}"

    def _scoring(self) -> str:
        train = self.params.train
        in_bf16 = self.has_bf16 and not (train.mode == "frozen" and train.precision == "fp32")
        placement = plan_scoring(self._backbone.as_reward_model(), 2 if in_bf16 else 4, self.params.runtime, self.gpus)
        return f"a copy of the model on {'each of ' if len(placement.devices) > 1 else ''}{placement}"

    def _search(self) -> str:
        return _described(self.colocation([self._backbone.as_reward_model()]))


def _described(colocation: Colocation) -> str:
    slow = ", which is slow" if colocation.placement.is_on_cpu else ""
    return f"the scorer on {colocation.placement}{slow}" + (f"; {colocation.serving}" if colocation.serving else "")


def local_plan(params: Params) -> Plan:
    gpus, is_native = present_gpus(), True
    if gpus.count:
        from prmflow.hardware.devices import has_bf16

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

    from prmflow.model.local import LocalBackend
    from prmflow.model.servers.vllm_backend import VllmBackend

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
