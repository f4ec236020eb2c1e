"""What the next run will cost. Solutions are counted, and tokens, time and disk are an order of magnitude."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

import torch

from prmflow.annotators.annotator import get_annotator
from prmflow.config.data_stages import PolicyParams
from prmflow.config.hub import ModelSource, backbone_source, pinned, policy_source
from prmflow.config.model_stages import SearchParams, TrainParams
from prmflow.config.params import Params
from prmflow.core.labels import merged
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Tree
from prmflow.data.splits import Splits
from prmflow.domains.domain import get_domain
from prmflow.hardware.devices import device, has_bf16, resolved, speed_up
from prmflow.hardware.gpus import present_gpus
from prmflow.hardware.shape import MODELS, ModelShape, published_weights
from prmflow.sampling.journal import Journal
from prmflow.sampling.sampler import open_journal
from prmflow.workspace.folder import Workspace
from prmflow.workspace.gpu_plan import BEFORE_TRAINING
from prmflow.workspace.needs import has_own_labels, runs_searches

STARTUP_SECONDS = 120
CHARACTERS_PER_TOKEN = 3.5
MIXED_SHARE = 0.6
"""The assumed fraction of problems that pass the question filter."""
SAMPLING_EFFICIENCY, DENSE_EFFICIENCY = 0.3, 0.5
"""The fraction of raw matmul speed that decoding, and training or scoring, reach."""
BYTES_PER_WEIGHT = {"frozen": 10, "lora": 20, "fine_tune": 44}
"""Copies in the outputs, DVC's cache and the registry, and two checkpoints while the next is written."""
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


def first_run_seconds(workspace: Workspace, params: Params, splits: Splits) -> float:
    return sum(seconds_of(count_work(workspace, params, splits, BEFORE_TRAINING), params).values())


def count_work(workspace: Workspace, params: Params, splits: Splits, stale: Collection[str]) -> Work:
    annotate, search, problems = params.annotate, params.search, splits.problems
    annotator, journal = get_annotator(annotate), open_journal(workspace.journals, params.policy, get_domain(params))
    samples = {name: 0 if getattr(params.generate.logged, name) else count for name, count in params.generate.samples}
    stored = {name: _count_stored(journal, own, samples[name]) for name, own in problems.items()}
    new = {name: samples[name] * len(own) - stored[name] for name, own in problems.items()}

    budget = annotate.budget if annotator.needs_rollouts else 0
    probes = budget * (len(problems["train"]) if "annotate" in stale else new["train"] // max(samples["train"], 1))
    labelled_share = MIXED_SHARE if annotator.filters_problems(annotate) else 1
    searched = len(problems[search.split][: search.problems]) * _solutions_a_search(search) * runs_searches(params)
    length = _sample_length(params.policy, problems["train"])

    def tokens(split: str, solutions: float) -> float:
        return sum(len(each.question) / CHARACTERS_PER_TOKEN + solutions * length for each in problems[split])

    # A probe starts halfway down a solution, on average.
    sampled = length * (sum(new.values()) + probes * labelled_share / 2 + searched)
    mutants = 1 + annotate.mutation.mutants_per_line if annotator.needs_reference else 0
    own = labelled_share * tokens("train", samples["train"] + budget / 2 + mutants) if has_own_labels(params) else 0
    epochs = 1 if params.train.mode == "frozen" else params.train.epochs
    trained = 0 if BEFORE_TRAINING.isdisjoint(stale) else epochs * (own + _labelled_tokens(splits.labelled["train"]))
    scored = length * searched
    for name in problems.keys() - {"train"}:
        scored += tokens(name, samples[name]) + _labelled_tokens(merged(splits.labelled[name]))
    return Work(sum(new.values()), sum(stored.values()), probes, sampled, trained, scored)


def seconds_of(work: Work, params: Params, server_speed: float | None = None) -> dict[str, float]:
    """For each kind of work. `server_speed` is the policy's tokens a second, if they were measured."""
    sampling = work.sampled_tokens / (server_speed or _sampling_speed(params)) if work.sampled_tokens else 0
    training, scoring = model_seconds(work, params)
    return {"sampling": sampling, "training": training, "scoring": scoring, "starting and registering": STARTUP_SECONDS}


def model_seconds(work: Work, params: Params) -> tuple[float, float]:
    """The seconds of training and of scoring. A token costs two operations for each weight, or six with gradients."""
    train, is_frozen = params.train, params.train.mode == "frozen"
    ranks = (params.runtime.processes or torch.cuda.device_count()) if device().type == "cuda" else 1
    tunes_in = "bf16" if has_bf16() and train.precision != "fp32" else "fp32"
    precision = resolved(train.precision) if is_frozen else tunes_in
    per_token = 2 * _kept_weights(train) / (ranks * DENSE_EFFICIENCY * _measure_flops(precision))
    return per_token * work.trained_tokens * (1 if is_frozen else 3), per_token * work.scored_tokens


def disk_bytes(work: Work, params: TrainParams) -> int:
    """The most that the run adds at any moment."""
    total = STORED_BYTES_PER_TOKEN * work.sampled_tokens
    if work.trained_tokens:
        kind = "lora" if params.lora_rank and params.mode == "fine_tune" else params.mode
        total += BYTES_PER_WEIGHT[kind] * _kept_weights(params)
    if work.trained_tokens and params.mode == "frozen":
        total += FEATURE_BYTES_PER_TOKEN * len(params.frozen.depths) * (work.trained_tokens + work.scored_tokens)
    return round(total)


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _solutions_a_search(params: SearchParams) -> float:
    """What the searches of one problem cost together, in whole solutions. `hgs` mostly accepts an early step."""
    widths = {"best_of_n": 1, "hgs": params.candidates**-0.5, "mcts": params.walks}
    return sum(params.candidates * widths.get(method, params.beams) for method in params.methods)


def _count_stored(journal: Journal, problems: Sequence[Problem], samples: int) -> int:
    return sum(journal.get(each, (ROOT, visit, False)) is not None for each in problems for visit in range(samples))


def _sample_length(params: PolicyParams, problems: Sequence[Problem]) -> float:
    """After worked examples, a sample is about as long as its reference, or half again as long as its question."""
    lengths = [len("".join(each.worked_steps).strip()) or 1.5 * len(each.question) for each in problems]
    half = params.max_tokens / 2
    return min(fmean(lengths) / CHARACTERS_PER_TOKEN, half) if lengths and params.prompt == "few_shot" else half


def _labelled_tokens(trees: Sequence[Tree]) -> float:
    """A log is read whole, also where it has only an outcome."""
    characters = 0
    for tree in trees:
        steps = {label.node[-1] for label in tree.labels} | {step for log in tree.logs for step in log.steps}
        characters += len(tree.problem.question) + sum(map(len, steps))
    return characters / CHARACTERS_PER_TOKEN


def _sampling_speed(params: Params) -> float:
    gpus, precision = 1, resolved("auto")
    if params.runtime.engine == "vllm":
        gpus, precision = max(present_gpus().count, 1), "bf16" if has_bf16() else "fp32"
    flops = gpus * SAMPLING_EFFICIENCY * _measure_flops(precision)
    return flops / (2 * _weights(policy_source(params.policy)))


def _kept_weights(params: TrainParams) -> float:
    """The reward model's parameter count. A frozen backbone counts only up to its deepest layer in use."""
    return _weights(backbone_source(params)) * (max(params.frozen.depths) if params.mode == "frozen" else 1)


def _weights(source: ModelSource) -> int:
    if source.name in MODELS and not source.folder:
        return published_weights(source.name)
    shape = ModelShape.of_source(pinned(source))
    return shape.weights if shape else 1  # An architecture that only vLLM knows is left out of the estimate.


@cache
@torch.inference_mode()
def _measure_flops(precision: str) -> float:
    size, dtype = 8192 if device().type == "cuda" else 1024, torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.rand(size, size, device=device(), dtype=dtype)
    layer = torch.nn.Sequential(torch.nn.Linear(size, size, device=device(), dtype=dtype))
    if precision == "int8":
        speed_up(layer, precision)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        layer(matrix)[0, 0].item()  # Reading a result waits for a GPU.
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
