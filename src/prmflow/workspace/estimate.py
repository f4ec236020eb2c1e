"""What the next run will cost. Rollouts are counted, and times are rough. A warm start takes less."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

import torch

from prmflow.annotators.annotator import get_annotator
from prmflow.config.data_stages import AnnotateParams
from prmflow.config.hub import ModelSource, backbone_source, pinned, policy_source
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import Params
from prmflow.core.labels import merged
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Tree
from prmflow.data.splits import Splits
from prmflow.domains.domain import get_domain
from prmflow.hardware.devices import Int8Linear, device, has_bf16, resolved
from prmflow.hardware.gpus import present_gpus
from prmflow.hardware.shape import MODELS, ModelShape, published_weights
from prmflow.sampling.journal import Journal
from prmflow.sampling.sampler import open_journal
from prmflow.workspace.folder import Workspace
from prmflow.workspace.gpu_plan import BEFORE_TRAINING
from prmflow.workspace.needs import has_own_labels

STARTUP_SECONDS = 120
CHARACTERS_PER_TOKEN = 3.5
MIXED_SHARE = 0.6
"""The assumed fraction of problems that pass the question filter."""
MATH_SHARE = 0.6
"""The fraction of a solution's tokens that the math-only views keep. Measured on word problems."""
QUESTION_FACTOR = 1.3
"""How much the question after each step lengthens a frozen backbone's input."""
SAMPLING_EFFICIENCY, DENSE_EFFICIENCY = 0.3, 0.5
"""The fraction of raw matmul speed that decoding, and training or scoring, reach."""
CHECKPOINT_BYTES_PER_WEIGHT = 2 * 16  # With Adam's state, and two of them while the next is written.
STORED_BYTES_PER_TOKEN = 40
FEATURE_BYTES_PER_TOKEN = 4000
"""For each layer of a 3B backbone."""


@dataclass(frozen=True)
class Work:
    solutions: int
    stored_solutions: int
    max_probes: int
    sampled_tokens: float
    trained_tokens: float
    scored_tokens: float


@dataclass(frozen=True)
class Cost:
    work: Work
    seconds: dict[str, float]
    kept_bytes: int
    temporary_bytes: int


def estimate_cost(
    workspace: Workspace, params: Params, splits: Splits, stale: Collection[str], server_speed: float | None
) -> Cost:
    work = count_work(workspace, params, splits, stale)
    disk = disk_bytes(work, params)
    if BEFORE_TRAINING.isdisjoint(stale):
        work, disk = replace(work, trained_tokens=0), (0, 0)
    sampling = work.sampled_tokens / (server_speed or _sampling_speed(params)) if work.sampled_tokens else 0
    training, scoring = model_seconds(work, params)
    seconds = {"sampling": sampling, "training": training, "scoring": scoring}
    return Cost(work, seconds | {"starting and registering": STARTUP_SECONDS}, *disk)


def first_run_seconds(workspace: Workspace, params: Params, splits: Splits) -> float:
    return sum(estimate_cost(workspace, params, splits, BEFORE_TRAINING, None).seconds.values())


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def count_work(workspace: Workspace, params: Params, splits: Splits, stale: Collection[str]) -> Work:
    store, annotate = open_journal(workspace.journals, params.policy, get_domain(params)), params.annotate
    annotator = get_annotator(annotate)
    budget = annotate.budget if annotator.needs_rollouts else 0
    wanted = {name: 0 if getattr(params.generate.logged, name) else count for name, count in params.generate.samples}
    draws = {
        name: [_stored_tokens(store, each, wanted[name]) for each in problems]
        for name, problems in splits.problems.items()
    }
    stored = [tokens for rows in draws.values() for row in rows for tokens in row if tokens is not None]
    missing = {name: sum(row.count(None) for row in rows) for name, rows in draws.items()}
    length = fmean(stored) if stored else _sample_length(params, splits.problems["train"])

    to_annotate = len(draws["train"]) if "annotate" in stale else sum(None in row for row in draws["train"])
    probes = to_annotate * budget
    labelled_share = MIXED_SHARE if annotator.filters_problems(annotate) else 1
    search = params.search
    searched = (
        len(splits.problems[search.split][: search.problems]) * len(search.methods) * search.beams * search.candidates
    )
    # A probe starts halfway down a solution, on average.
    sampled = length * (sum(missing.values()) + probes * labelled_share / 2 + searched)

    shown = length * (MATH_SHARE if params.train.view in ("math", "last_expression") else 1)
    per_tree = shown * (wanted["train"] + budget / 2)
    trained = [_tokens(each) + per_tree + _mutated(each, annotate) for each in splits.problems["train"]]
    own = sum(trained) * labelled_share if has_own_labels(params) else 0
    imported = _labelled_tokens(splits.labelled["train"])
    labelled = sum(_labelled_tokens(merged(trees)) for name, trees in splits.labelled.items() if name != "train")
    held_out = _held_out_tokens(splits.problems, wanted, shown)
    is_frozen = params.train.mode == "frozen"
    asked = QUESTION_FACTOR if is_frozen and params.train.frozen.question else 1
    return Work(
        sum(missing.values()),
        len(stored),
        probes,
        sampled,
        (own + imported) * asked * (1 if is_frozen else params.train.epochs),
        (held_out + labelled + searched * shown) * asked,
    )


def _sample_length(params: Params, problems: Sequence[Problem]) -> float:
    """After worked examples, a sample is about as long as its reference, or half again as long as its question."""
    lengths = [len("".join(each.worked_steps).strip()) or 1.5 * len(each.question) for each in problems]
    half = params.policy.max_tokens / 2
    return min(fmean(lengths) / CHARACTERS_PER_TOKEN, half) if lengths and params.policy.prompt == "few_shot" else half


def _sampling_speed(params: Params) -> float:
    """Tokens a second on this machine. A token costs two operations for each weight."""
    gpus = max(present_gpus().count, 1) if params.runtime.engine == "vllm" else 1
    return gpus * SAMPLING_EFFICIENCY * _measure_flops(_bf16_if(True)) / (2 * _weights(policy_source(params.policy)))


def model_seconds(work: Work, params: Params) -> tuple[float, float]:
    """The seconds of training and of scoring."""
    weights, ranks = _kept_weights(params.train), params.runtime.processes or torch.cuda.device_count()
    on_gpu, is_frozen = device().type == "cuda", params.train.mode == "frozen"
    if is_frozen:
        trains_in = scores_in = resolved(params.train.precision)
    else:
        trains_in, scores_in = _bf16_if(params.train.precision != "fp32"), _bf16_if(on_gpu or params.evaluate.bf16)
    operations = (2 if is_frozen else 6) * weights * work.trained_tokens
    training = operations / _measure_flops(trains_in) / (ranks if on_gpu else 1)
    scoring = 2 * weights * work.scored_tokens / _measure_flops(scores_in) / (ranks if on_gpu else 1)
    return training / DENSE_EFFICIENCY, scoring / DENSE_EFFICIENCY


def disk_bytes(work: Work, params: Params) -> tuple[int, int]:
    """Kept and temporary bytes. The weights are kept in outputs (twice), DVC's cache and the registry."""
    weights = round(_kept_weights(params.train))
    if params.train.mode == "frozen":
        layers = len(params.train.frozen.depths)
        features = FEATURE_BYTES_PER_TOKEN * layers * (work.trained_tokens + work.scored_tokens)
        return round(4 * weights * 2 + features + STORED_BYTES_PER_TOKEN * work.sampled_tokens), weights * 2
    kept = 4 * weights * (2 if has_bf16() and params.train.precision != "fp32" else 4)
    temporary = weights * (2 * 4 if params.train.lora_rank else CHECKPOINT_BYTES_PER_WEIGHT)
    return round(kept + STORED_BYTES_PER_TOKEN * work.sampled_tokens), temporary


def _stored_tokens(store: Journal, problem: Problem, samples: int) -> list[int | None]:
    """The token count of each of a problem's samples, or None for one that is not stored."""
    rollouts = (store.get(problem, (ROOT, visit, False)) for visit in range(samples))
    return [each.tokens if each else None for each in rollouts]


def _tokens(problem: Problem, steps: Collection[str] = ()) -> float:
    return sum(map(len, [problem.question, *steps])) / CHARACTERS_PER_TOKEN


def _labelled_tokens(trees: Sequence[Tree]) -> float:
    return sum(_tokens(tree.problem, _steps_read(tree)) for tree in trees)


def _steps_read(tree: Tree) -> set[str]:
    """A log is read whole, also where it has only an outcome."""
    return {label.node[-1] for label in tree.labels} | {step for log in tree.logs for step in log.steps}


def _kept_weights(params: TrainParams) -> float:
    """The reward model's parameter count. A frozen backbone counts only up to its deepest layer in use."""
    return _weights(backbone_source(params)) * (max(params.frozen.depths) if params.mode == "frozen" else 1)


def _mutated(problem: Problem, params: AnnotateParams) -> float:
    copies = 1 + params.mutation.mutants_per_line if get_annotator(params).needs_reference else 0
    return copies * len(problem.worked_solution) / CHARACTERS_PER_TOKEN


def _held_out_tokens(problems: Mapping[str, list[Problem]], samples: Mapping[str, int], length: float) -> float:
    return sum(
        _tokens(each) + length * samples[name] for name in problems if name != "train" for each in problems[name]
    )


def _weights(source: ModelSource) -> int:
    if source.name in MODELS and not source.folder:
        return published_weights(source.name)
    shape = ModelShape.of_source(pinned(source))
    return shape.weights if shape else 1  # An architecture that only vLLM knows is left out of the estimate.


def _bf16_if(is_wanted: bool) -> str:
    return "bf16" if is_wanted and has_bf16() else "fp32"


@cache
@torch.inference_mode()
def _measure_flops(precision: str) -> float:
    size, dtype = 8192 if device().type == "cuda" else 1024, torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.rand(size, size, device=device(), dtype=dtype)
    linear = torch.nn.Linear(size, size, device=device(), dtype=dtype)
    layer = Int8Linear(linear) if precision == "int8" else linear
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        layer(matrix)[0, 0].item()  # Reading a result waits for a GPU.
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
