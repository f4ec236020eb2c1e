"""`prmflow doctor --test`: a tiny random model through each kind of work that a run does on this machine."""

import asyncio
import inspect
import random
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

from prmflow.config.params import Params, RuntimeParams
from prmflow.core.completions import Policy
from prmflow.core.errors import RunError
from prmflow.core.processes import child_environment
from prmflow.core.tree import ROOT, Label, Tree, tree_writer
from prmflow.data.builtin import builtin_problems
from prmflow.hardware.devices import device, has_bf16
from prmflow.hardware.gpus import present_gpus
from prmflow.hardware.layout import local_ranks, on_every_gpu
from prmflow.model.attention import without_cudnn
from prmflow.model.checkpoint import load_folder
from prmflow.model.packing import marked_logits, pack
from prmflow.model.scores import Scorer, ScoringConfig
from prmflow.training.backbone import head_parameters, load_classifier, outputs_of
from prmflow.training.launch import train_model
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_sampler, open_search_models

# vLLM's kernels need heads of 64 or more, and eight of them can be split over eight GPUs.
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
LAYERS, CONTEXT = 2, 131_072
"""The context is long enough for any --max-model-len that a user's command may state."""

PROBLEMS_PER_RANK, SAMPLES, EPOCHS = 8, 4, 4
TOLERANCE = {torch.float32: 0.001, torch.bfloat16: 0.05}
"""The relative error that rounding may cause."""
SCORE_TOLERANCE = 0.05


async def run_self_test(workspace: Workspace | None) -> AsyncIterator[tuple[str, str | Exception]]:
    """Each check's name, and what it saw or why it failed."""
    with tempfile.TemporaryDirectory() as scratch:
        test = SelfTest(_local_runtime(workspace), Path(scratch))
        yield await _check("attention", test.attention)
        yield await _check("training", test.training)
        async with test.side_by_side() as (policy, scorer):
            yield (sampling := await _check("sampling", partial(test.sampling, policy)))
            if isinstance(sampling[1], str):
                yield await _check("scoring", partial(test.scoring, policy, scorer))


async def _check(name: str, check: Callable[[], object]) -> tuple[str, str | Exception]:
    try:
        finding = check()
        return name, str(await finding if inspect.isawaitable(finding) else finding)
    except (RunError, RuntimeError) as error:  # A broken driver or kernel raises the second.
        return name, error


def _local_runtime(workspace: Workspace | None) -> RuntimeParams:
    """Outside a workspace, vLLM is tested if it is installed and has a GPU."""
    if workspace:
        return workspace.params().runtime.model_copy(update={"urls": [], "launcher": None})
    has_vllm = shutil.which("vllm", path=child_environment()["PATH"]) and present_gpus().count
    return RuntimeParams(engine="vllm" if has_vllm else "embedded")


class SelfTest:
    def __init__(self, runtime: RuntimeParams, scratch: Path) -> None:
        _save_tiny_model(backbone := scratch / "backbone")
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


def _save_tiny_model(folder: Path) -> None:
    """Saves a tiny random Llama with a byte-level tokenizer."""
    names = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)

    lengths = {"num_hidden_layers": LAYERS, "max_position_embeddings": CONTEXT, "vocab_size": len(names)}
    config = AutoConfig.for_model("llama", **SIZES, **lengths, bos_token_id=None, eos_token_id=0)
    torch.manual_seed(0)
    logging.disable_progress_bar()
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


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
