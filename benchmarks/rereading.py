"""The reward model of the benchmarks, and the way that peers score with it: each solution whole, in padded batches."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import harness
import torch
from backbones import save_random_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForTokenClassification, AutoTokenizer

from prmflow.config.hub import ModelSource, backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.hardware.devices import compute, prepack
from prmflow.model.attention import without_cudnn
from prmflow.model.checkpoint import load_network
from prmflow.model.network import Network
from prmflow.model.scores import ScoringConfig, Solution
from prmflow.training.backbone import head_parameters, load_backbone

BATCH = {"cpu": 4, "cuda": 64}
"""A CPU is fastest with the least padding, and a GPU with the fullest batch."""


def add_model_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="A reward model's folder. Default: the 135M backbone under a random head.")


@contextmanager
def reward_model(name: str | None, shape: str | None = None) -> Iterator[ModelSource]:
    with tempfile.TemporaryDirectory() as folder:
        if shape:
            save_random_model(shape, AutoModelForTokenClassification, Path(folder))
        elif name is None:
            network = load_backbone(TrainParams(), harness.precision())
            torch.nn.init.normal_(*head_parameters(network), std=0.02)  # type: ignore[arg-type,misc]
            network.save_pretrained(folder)
            backbone_source(TrainParams()).load(AutoTokenizer).save_pretrained(folder)
        ScoringConfig().save(Path(folder))
        yield ModelSource(name or folder, "main", "--model")


class Rereader:
    """It has the precision, the prepacked weights and the choice of attention kernels that prmflow's search has."""

    def __init__(self, network: Network) -> None:
        self._network, self.tokens_read = network, 0
        prepack(network.module.base_model)

    @classmethod
    async def start(cls, source: ModelSource) -> "Rereader":
        return await compute(lambda: cls(load_network(source, fast=True)))

    async def last_scores(self, solutions: Sequence[Solution]) -> list[float]:
        return await compute(lambda: self._read([self._network.encode(*each)[0][0].tokens for each in solutions]))

    @without_cudnn()
    def _read(self, sequences: list[tuple[int, ...]]) -> list[float]:
        module, scores = self._network.module, [0.0] * len(sequences)
        by_length, size = sorted(range(len(sequences)), key=lambda n: len(sequences[n])), BATCH[module.device.type]
        for batch in (by_length[first : first + size] for first in range(0, len(by_length), size)):
            # Padded on the right, a causal model needs no mask, and takes the fastest kernel.
            tokens = pad_sequence([torch.tensor(sequences[n]) for n in batch], batch_first=True).to(module.device)
            logits = module(tokens, use_cache=False).logits[range(len(batch)), [len(sequences[n]) - 1 for n in batch]]
            for n, score in zip(batch, logits[:, -1].float().sigmoid().tolist(), strict=True):
                scores[n] = score
        self.tokens_read += sum(map(len, sequences))
        return scores
