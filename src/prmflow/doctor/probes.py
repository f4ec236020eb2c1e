"""The self-test's checks. Each returns what it saw, or raises an error."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import torch

from prmflow.config.params import Params
from prmflow.config.runtime import Runtime
from prmflow.core.errors import RunError
from prmflow.core.tree import ROOT, Label, Tree, tree_writer
from prmflow.data.builtin import builtin_problems
from prmflow.doctor.tiny_model import save_tiny_model
from prmflow.inference.attention import without_cudnn
from prmflow.inference.gpus import present_gpus
from prmflow.inference.hardware import device, has_bf16
from prmflow.pipeline.models import open_sampler, open_search_models
from prmflow.planning.scorers import on_every_gpu
from prmflow.planning.training import local_ranks
from prmflow.reward.loading import load_folder
from prmflow.reward.packing import pack
from prmflow.reward.passes import marked_logits
from prmflow.reward.protocol import Scorer
from prmflow.reward.scores import ScoringConfig
from prmflow.rollout.protocol import Policy
from prmflow.training.backbone import head_parameters, load_classifier, outputs_of
from prmflow.training.launch import train_model

PROBLEMS_PER_RANK, SAMPLES, EPOCHS = 8, 4, 4
TOLERANCE = {torch.float32: 0.001, torch.bfloat16: 0.05}
"""The relative error that rounding may cause."""
SCORE_TOLERANCE = 0.05


class SelfTest:
    def __init__(self, runtime: Runtime, scratch: Path) -> None:
        save_tiny_model(backbone := scratch / "backbone")
        self._scratch, self._model = scratch, scratch / "model"
        self._problems = builtin_problems(PROBLEMS_PER_RANK * local_ranks(runtime.processes, present_gpus()))
        train = {"zero_stage": 3, "epochs": EPOCHS, "batch_size": len(self._problems) // 2, "learning_rate": 2e-4}
        self._params = Params.model_validate(
            {
                "policy": {"model": str(backbone), "max_tokens": 48},
                "train": {"backbone": str(backbone), "gradient_checkpointing": True} | train,
                "runtime": runtime,
            }
        )

    def attention(self) -> str:
        """Compares tree attention's outputs and gradients on a random tree with those of each path run alone."""
        dtype, paths = torch.bfloat16 if has_bf16() else torch.float32, _random_paths()
        ours, plain = (self._classifier(dtype) for _ in range(2))
        rows = pack([(path, [(len(path) - 1, number)]) for number, path in enumerate(paths)], 4096, branching=True)
        with without_cudnn():
            for _ in range(2):  # The first pass warms the kernels up.
                ours.zero_grad()
                started = time.perf_counter()
                logits, numbers = marked_logits(ours, rows, branching=True)
                logits.sum().backward()
                found = logits[numbers.argsort(), 0].cpu(), _gradients(ours)
                seconds = time.perf_counter() - started
            alone = torch.stack([plain(torch.tensor([path], device=device())).logits[0, -1, 0] for path in paths])
            alone.sum().backward()
        expected = alone.float().cpu(), _gradients(plain)
        gap = max(((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True))
        if not gap <= TOLERANCE[dtype]:
            raise RunError(f"Tree attention is {gap:.1%} off plain attention. Try another release of torch.")
        return f"a tree is within {gap:.2%} of its paths read alone; {_speed(sum(map(len, rows)), seconds)}"

    def training(self) -> str:
        with tree_writer(trees := self._scratch / "trees.jsonl") as write:
            for problem in self._problems:
                write(Tree(problem, labels=[Label(("Yes.",), 1, 0, "test"), Label(("No!",), 0, 0, "test")]))
        params = self._params
        report = train_model(
            params.train, [trees], self._model, ScoringConfig(), params.runtime, self._scratch / "state"
        )
        first, *_, last = (point["loss"] for point in report["curve"])
        if not last < first:
            raise RunError(f"The loss went from {first:.3f} to {last:.3f} on labels that a model cannot fail to learn.")
        speed = _speed(EPOCHS * report["metrics"]["tokens_per_epoch"], report["seconds"])
        placement = on_every_gpu(params.runtime, present_gpus())
        return f"under ZeRO-3 on {placement}, the loss fell from {first:.2f} to {last:.2f}; {speed}"

    @asynccontextmanager
    async def side_by_side(self) -> AsyncIterator[tuple[Policy, Scorer | None]]:
        """Opens the policy and the scorer together, as a search does. The scorer is None if training failed."""
        if not self._model.exists():
            async with open_sampler(self._params) as policy:
                yield policy, None
            return
        async with open_search_models(self._params, self._model, None) as models:
            yield models.policy, models.scorer

    async def sampling(self, policy: Policy) -> str:
        await policy.sample(self._problems[0], ROOT, range(SAMPLES, SAMPLES + 1))  # Starts the engine.
        started = time.perf_counter()
        drawn = await asyncio.gather(*(policy.sample(each, ROOT, range(SAMPLES)) for each in self._problems))
        tokens, seconds = sum(each.tokens for own in drawn for each in own), time.perf_counter() - started
        if len(texts := {each.steps for own in drawn for each in own}) <= len(drawn):
            raise RunError(f"{SAMPLES * len(drawn)} random samples have only {len(texts)} texts. Check the engine.")
        engine = "vLLM" if self._params.runtime.engine == "vllm" else "the embedded engine"
        return f"{SAMPLES * len(drawn)} samples from {engine}; {_speed(tokens, seconds)}"

    async def scoring(self, policy: Policy, scorer: Scorer | None) -> str:
        if scorer is None:
            raise RunError("It needs the model that training did not make.")
        solutions = [(each.question, [*each.extra["steps"], end]) for each in self._problems for end in ("Yes.", "No!")]
        more = asyncio.gather(*(policy.sample(each, ROOT, range(SAMPLES, 2 * SAMPLES)) for each in self._problems))
        started = time.perf_counter()
        try:
            scored = await asyncio.gather(*(scorer.score(*each) for each in solutions))
            seconds = time.perf_counter() - started
        finally:
            await more
        network = load_folder(self._model)
        pairs = zip(scored, network.probabilities(solutions), strict=True)
        gap = max(abs(a - b) for live, whole in pairs for a, b in zip(live.scores, whole.positive, strict=True))
        if not gap <= SCORE_TOLERANCE:
            raise RunError(f"A step's score in a search is {gap:.2f} off its score in evaluation.")
        tokens = sum(len(sequence.tokens) for each in solutions for sequence in network.encode(*each)[0])
        return f"while the policy samples, and within {gap:.3f} of evaluation's scores; {_speed(tokens, seconds)}"

    def _classifier(self, dtype: torch.dtype) -> Any:
        network = load_classifier(self._params.train, dtype, outputs_of(self._params.train)).to(device())
        for weights in head_parameters(network):  # Under a head of zeros, all else would have no gradient.
            weights.detach().copy_(torch.linspace(-0.1, 0.1, weights.shape[-1]))
        return network


def _random_paths() -> list[tuple[int, ...]]:
    """The paths of a random tree, which is longer than one run of tree attention on any device."""
    rng, paths = random.Random(0), [tuple[int, ...]()]
    for _ in range(24):
        parent = rng.choice(paths)
        paths.append((*parent[: rng.randint(0, len(parent))], *(rng.randrange(256) for _ in range(64))))
    return paths[1:]


def _gradients(network: Any) -> torch.Tensor:
    return torch.cat([each.grad.flatten() for each in network.parameters()]).float().cpu()


def _speed(tokens: int, seconds: float) -> str:
    return f"{tokens / seconds:,.0f} tokens/s"
