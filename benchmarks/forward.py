"""Scoring ProcessBench solutions and tau-bench logs with a head on a frozen backbone, against OpenVINO and llama.cpp.

Each peer runs the model's own layers on the same tokens, and its hidden states go through the same head. llama.cpp
keeps the system prompt from one log to the next. OpenVINO has no such cache here, so its time is cut by the share of
tokens that a cache would spare it. `openvino` has its default settings. Each `tuned` side has the fastest of several.
`share_of_products` is the time that prmflow's matrix products take alone, at their best rate, over its whole time.
"""

import argparse
import gzip
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import harness
import torch
from public import public_file
from sklearn.metrics import roc_auc_score
from transformers import AutoModel

from prmflow import RewardModel
from prmflow.config.hub import ModelSource
from prmflow.core.files import Record
from prmflow.data.chat.solutions import Chat
from prmflow.hardware.devices import has_bf16, resolved
from prmflow.hardware.int8 import Int8Linear
from prmflow.model.checkpoint import load_network
from prmflow.model.classifier import stored_head
from prmflow.model.encoder import Encoded
from prmflow.model.network import Network, to_probabilities
from prmflow.model.prefixes import trie_size
from prmflow.model.scores import Solution

WARM_UP: Solution = ("What is 2 + 3?", ["It is 5."])
MAX_MEAN_DIFFERENCE = 0.03
GROUP_SIZES, DEFAULT_GROUP_SIZE = (64, 128, 256, 512), 32
TRIAL_TOKENS = 384

Scores = list[list[float]]


def sampled(rows: list[Any], count: int) -> list[Any]:
    return random.Random(0).sample(rows, count)


def peers(body: Any) -> Iterator[tuple[str, Any]]:
    from runtimes import LlamaCpp, OpenVino, openvino_graph

    def fastest(makers: Sequence[Callable[[], Any]]) -> Any:
        def seconds(make: Callable[[], Any]) -> float:
            (runtime := make()).hidden((1, 2, 3), [2])
            started = time.perf_counter()
            runtime.hidden(tuple(range(TRIAL_TOKENS)), [TRIAL_TOKENS - 1])
            return time.perf_counter() - started

        return min(makers, key=seconds)()

    yield "llama.cpp", LlamaCpp(body)
    compiled = partial(OpenVino, body, openvino_graph(body), "bf16" if has_bf16() else "f32")
    yield "openvino", compiled(DEFAULT_GROUP_SIZE)
    yield "openvino, tuned", fastest([partial(compiled, size) for size in GROUP_SIZES])


def peer_scores(runtime: Any, network: Network, head: torch.Tensor, solutions: Sequence[Solution]) -> Scores:
    def logits(sequence: Encoded) -> torch.Tensor:
        rows: torch.Tensor = runtime.hidden(sequence.tokens, list(sequence.ends.values())) @ head.T
        return rows

    found = []
    for sequences, steps in (network.encode(*each) for each in solutions):
        own = torch.cat(list(map(logits, sequences)))
        found.append(to_probabilities(own, sequences, steps, network.scoring, "").positive)
    return found


def products_seconds(body: Any) -> float:
    """For one token."""
    seconds, tokens = 0.0, 1024
    for layer in (each for each in body.layers[0].modules() if isinstance(each, torch.nn.Linear)):
        product, times = Int8Linear(layer).product, []
        inputs = torch.randint(256, (tokens, layer.in_features), dtype=torch.uint8)
        for _ in range(5):
            started = time.perf_counter()
            product(inputs)
            times.append(time.perf_counter() - started)
        seconds += min(times)
    return len(body.layers) * seconds / tokens


def mean_difference(a: Scores, b: Scores) -> float:
    return fmean(abs(x - y) for own, other in zip(a, b, strict=True) for x, y in zip(own, other, strict=True))


def step_auc(scores: Scores, rows: Sequence[Record]) -> float:
    """Over the steps up to the first error."""
    steps = [
        (step != row["label"], score)
        for own, row in zip(scores, rows, strict=True)
        for step, score in enumerate(own)
        if row["label"] < 0 or step <= row["label"]
    ]
    return float(roc_auc_score(*zip(*steps, strict=True)))


@torch.inference_mode()
def compare(arguments: argparse.Namespace) -> Record:
    harness.require_peer("llama_cpp")
    source = ModelSource(str(arguments.model), "main", "FOLDER")
    network, body = load_network(source), source.load(AutoModel, dtype="auto")
    harness.require(network.scoring.readout == "tokens" and resolved("auto") == "int8", "This is no token head in int8")
    rows = sampled(json.loads(public_file("processbench/gsm8k.json").read_bytes()), arguments.solutions)
    logs = sampled(
        json.loads(gzip.decompress(public_file("tau_bench/tau_airline.json.gz").read_bytes())), arguments.logs
    )
    chats = (Chat(log["traj"]).read(network.scoring.split) for log in logs)
    jobs: dict[str, list[Solution]] = {
        "processbench": [(row["problem"], row["steps"]) for row in rows],
        "tau_bench": [(chat.question, chat.steps) for chat in chats],
    }

    model, figures, scores, spared = RewardModel(network), dict[str, Record](), {}, {}
    model.score(*WARM_UP)
    for job, solutions in jobs.items():
        with harness.timed(f"prmflow on {job}") as timing:
            scores[job] = [each.positive for each in model.probabilities(solutions)]
        sequences = [each.tokens for solution in solutions for each in network.encode(*solution)[0]]
        spared[job] = 1 - (tokens := trie_size(sequences)) / sum(map(len, sequences))
        share = products_seconds(body) * tokens / timing.seconds
        figures[job] = {"tokens": tokens, "share_of_products": share, "seconds": {"prmflow": timing.seconds}}
    if arguments.reference:
        exact = RewardModel.load(arguments.model, precision=arguments.reference).probabilities(jobs["processbench"])
        both = {"int8": scores["processbench"], arguments.reference: [each.positive for each in exact]}
        figures["processbench"]["step_auc"] = {name: step_auc(own, rows) for name, own in both.items()}
        figures["processbench"]["mean_difference"] = mean_difference(*both.values())

    head = stored_head(source)["weight"]
    for name, runtime in peers(body):
        peer_scores(runtime, network, head, [WARM_UP])
        for job, solutions in jobs.items():
            with harness.timed(f"{name} on {job}") as timing:
                theirs = peer_scores(runtime, network, head, solutions)
            gap = mean_difference(scores[job], theirs)
            harness.require(gap <= MAX_MEAN_DIFFERENCE, f"The scores of {name} differ by {gap} on average")
            figures[job]["seconds"][name] = timing.seconds * (1 if name == "llama.cpp" else 1 - spared[job])
    for own in figures.values():
        ours, *others = own["seconds"].values()
        own["ratio"] = min(others) / ours
    return figures | {"precision": "int8", "ratio": min(own["ratio"] for own in figures.values())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="FOLDER", help="A workspace's outputs/model, on a frozen backbone.")
    parser.add_argument("--solutions", type=harness.positive, default=12, help="Default: %(default)s.")
    parser.add_argument("--logs", type=harness.positive, default=3, help="Default: %(default)s.")
    parser.add_argument("--reference", choices=["bf16", "fp32"], help="Also give the step AUC in this precision.")
    harness.run(parser, compare)
