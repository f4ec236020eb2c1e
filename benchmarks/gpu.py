"""The `gpu` tests, and training, scoring and sampling against plain transformers, on random weights with no network.

It needs none of Prefect, DVC, MLflow and vLLM, and no installation: `PYTHONPATH=src python benchmarks/gpu.py --device
cuda`. A part that fails is reported under `error`, and the others still run. `ratio` is the lowest of the three.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import torch
from rereading import Rereader
from tokenizers import ByteLevelBPETokenizer
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer, PreTrainedTokenizerFast

from prmflow.config.data_stages import Mutation, PolicyParams
from prmflow.config.hub import ModelSource
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.files import Record
from prmflow.core.labels import solutions_of
from prmflow.core.tree import ROOT, Tree, tree_writer
from prmflow.data.builtin import builtin_problems
from prmflow.domains.math.mistakes import mutation_labels
from prmflow.domains.math.problems import MathDomain
from prmflow.hardware.devices import compute, device
from prmflow.hardware.shape import MODELS, published_config
from prmflow.model.batcher import Batcher
from prmflow.model.encoder import Encoder
from prmflow.model.local import LocalBackend, load_incremental
from prmflow.model.scores import ScoringConfig
from prmflow.sampling.sampler import open_policy
from prmflow.training.launch import train_model

TEST_SECONDS = 270
PROBLEMS_PER_STEP, SAMPLES, NEW_TOKENS = 16, 8, 64
TOKENS_PER_PASS, ROWS_PER_PASS = 4096, 48
"""Of training, for each side. They come to about the same."""


def run_tests() -> Record:
    """Only the files that have such tests are collected, since others import the tools."""
    files = [file for file in (harness.CHECKOUT / "tests").rglob("test_*.py") if "mark.gpu" in file.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *map(str, files)]
    result = subprocess.run(command, cwd=harness.CHECKOUT, capture_output=True, text=True, timeout=TEST_SECONDS)
    print(result.stdout, result.stderr)
    return {"passed": not result.returncode, "summary": result.stdout.strip().rpartition("\n")[2]}


class Workload:
    """Built-in problems with their worked steps and mutants, and a random model that can read them."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self._folder, self._policy, self._scorer = folder, folder / "policy", folder / "scorer"
        self._trees = [
            Tree(each, labels=mutation_labels(each, each.worked_steps, Mutation(mutants_per_line=3)))
            for each in builtin_problems(arguments.problems)
        ]
        words = ByteLevelBPETokenizer()
        texts = [each.question + "".join(each.worked_steps) for each in builtin_problems(1000)]
        words.train_from_iterator(texts, 2000, special_tokens=["</s>"], show_progress=False)
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", pad_token="</s>")
        config = published_config(arguments.shape)
        config.update({"num_labels": 1, "token_classification_bias": False, "bos_token_id": None, "eos_token_id": 0})
        config.num_hidden_layers = arguments.layers or config.num_hidden_layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[: config.num_hidden_layers]
        kinds: dict[Path, Any] = {self._policy: AutoModelForCausalLM, self._scorer: AutoModelForTokenClassification}
        for place, kind in kinds.items():
            torch.manual_seed(0)
            with device():
                kind.from_config(config, dtype=harness.precision()).save_pretrained(place)
            tokenizer.save_pretrained(place)
        ScoringConfig().save(self._scorer)

    def training(self) -> Record:
        """Labels a second. The baseline reads each solution as a row of its own."""
        with tree_writer(file := self._folder / "trees.jsonl") as write:
            for tree in self._trees:
                write(tree)
        sizes = {"batch_size": PROBLEMS_PER_STEP, "micro_batch_tokens": TOKENS_PER_PASS, "epochs": 1}
        params = TrainParams.model_validate({"backbone": str(self._policy), "loss": "hard"} | sizes)
        runtime = RuntimeParams(processes=1)
        report = train_model(params, [file], self._folder / "model", ScoringConfig(), runtime, self._folder / "state")
        labels = sum(len(tree.labels) for tree in self._trees)
        return _rates(labels / report["seconds"], labels / self._plain_training())

    def _plain_training(self) -> float:
        network = AutoModelForTokenClassification.from_pretrained(self._scorer, dtype=torch.float32).to(device())
        network.get_input_embeddings().requires_grad_(False)
        optimizer = torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], 1e-5, fused=True)
        encoder = Encoder(AutoTokenizer.from_pretrained(self._scorer), ScoringConfig())
        steps = []
        for first in range(0, len(self._trees), PROBLEMS_PER_STEP):
            solutions = [each for tree in self._trees[first : first + PROBLEMS_PER_STEP] for each in solutions_of(tree)]
            rows = [torch.tensor(encoder.encode(each.problem.question, each.steps)[0].tokens) for each in solutions]
            rows.sort(key=len)
            steps.append([rows[start : start + ROWS_PER_PASS] for start in range(0, len(rows), ROWS_PER_PASS)])
        with harness.timed("transformers' training") as timing:
            for passes in steps:
                for rows in passes:
                    tokens, ends = pad_sequence(rows, batch_first=True).to(device()), [len(row) - 1 for row in rows]
                    with torch.autocast(device().type, torch.bfloat16, harness.precision() == torch.bfloat16):
                        logits = network(tokens, use_cache=False).logits[range(len(rows)), ends].float()
                    binary_cross_entropy_with_logits(logits, torch.ones_like(logits)).backward()
                optimizer.step()
                optimizer.zero_grad()
        return timing.seconds

    async def scoring(self) -> Record:
        """Candidates a second, depth by depth as in a search. The baseline reads each from its start."""
        source = ModelSource(str(self._scorer), "main", "--shape")
        scorer = Batcher(LocalBackend(await compute(lambda: load_incremental(source, fast=True))))
        rereader, candidates = await Rereader.start(source), dict[int, list[Any]]()
        for tree in self._trees:
            for label in tree.labels:
                candidates.setdefault(len(label.node), []).append((tree.problem.question, label.node))
        warm_up, depths = ("What is 2 + 3?", ["It is 5."]), [candidates[depth] for depth in sorted(candidates)]
        await asyncio.gather(scorer.score(*warm_up), rereader.last_scores([warm_up]))
        with harness.timed("prmflow's scoring") as ours:
            scored = [one for own in depths for one in await asyncio.gather(*(scorer.score(*each) for each in own))]
        with harness.timed("rereading") as theirs:
            reread = [score for own in depths for score in await rereader.last_scores(own)]
        gap = max(abs(own.scores[-1] - other) for own, other in zip(scored, reread, strict=True))
        harness.require(gap <= harness.tolerance(), f"Two scores of one step differ by {gap}")
        return _rates(len(scored) / ours.seconds, len(scored) / theirs.seconds) | {"largest_difference": gap}

    async def sampling(self) -> Record:
        """Tokens a second. The baseline is `generate`, on batches as large as the embedded engine's."""
        params, runtime = PolicyParams(model=str(self._policy), max_tokens=NEW_TOKENS), RuntimeParams()
        problems = [tree.problem for tree in self._trees[: len(self._trees) // SAMPLES]]
        async with open_policy(params, MathDomain(), runtime) as policy:
            await policy.sample(problems[0], ROOT, range(SAMPLES, SAMPLES + 1))
            with harness.timed("prmflow's sampling") as ours:
                drawn = await asyncio.gather(*(policy.sample(each, ROOT, range(SAMPLES)) for each in problems))
            prompts = [policy.prompt.render(each.question, ROOT) for each in problems for _ in range(SAMPLES)]
        model: Any = AutoModelForCausalLM.from_pretrained(self._policy, dtype=harness.precision()).to(device())
        tokenizer = AutoTokenizer.from_pretrained(self._policy, padding_side="left")
        settings = {"do_sample": True, "temperature": params.temperature, "top_k": 0, "pad_token_id": 0}
        batch, written = runtime.embedded_batch, 0
        model.generate(**tokenizer(prompts[0], return_tensors="pt").to(device()), max_new_tokens=2, **settings)
        with harness.timed("transformers' generate") as theirs:
            for first in range(0, len(prompts), batch):
                inputs = tokenizer(prompts[first : first + batch], return_tensors="pt", padding=True).to(device())
                output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **settings)
                written += int(output[:, inputs["input_ids"].shape[1] :].count_nonzero())
        return _rates(sum(each.tokens for own in drawn for each in own) / ours.seconds, written / theirs.seconds)


def _rates(ours: float, theirs: float) -> Record:
    return {"prmflow": round(ours, 1), "transformers": round(theirs, 1), "ratio": round(ours / theirs, 2)}


def _outcome(title: str, part: Callable[[], Record]) -> Record:
    try:
        with harness.timed(title) as timing:
            figures = part()
        return figures | {"seconds": round(timing.seconds)}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"[:500]}
    finally:
        torch.cuda.empty_cache()


def measure(arguments: argparse.Namespace) -> Record:
    tests = _outcome("the tests", run_tests)
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(arguments, Path(folder))
        parts = {
            "training": _outcome("training", work.training),
            "scoring": _outcome("scoring", lambda: asyncio.run(work.scoring())),
            "sampling": _outcome("sampling", lambda: asyncio.run(work.sampling())),
        }
    ratios = [each.get("ratio") for each in parts.values()]
    return {"tests": tests, **parts, "ratio": None if None in ratios else min(filter(None, ratios))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=MODELS, metavar="NAME", default="Qwen/Qwen2.5-1.5B-Instruct")
    parser.add_argument("--layers", type=harness.positive, help="Fewer than the shape has, to try it on a CPU.")
    parser.add_argument("--problems", type=harness.positive, default=512, help="At least 8. Default: %(default)s.")
    harness.run(parser, measure)
