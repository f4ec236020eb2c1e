"""Scoring single ProcessBench solutions with a head on a frozen backbone, against plain transformers on that backbone.

transformers runs all the layers, once a solution, in the fastest precision that it has here. It is spared the questions
after the steps, which prmflow does read. `profile` is the share of prmflow's time in each of the dearest operators.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import harness
import torch
from public import public_file
from transformers import AutoModel, AutoTokenizer

from prmflow import RewardModel
from prmflow.config.hub import ModelSource
from prmflow.core.files import Record
from prmflow.data.sources import read_file
from prmflow.hardware.devices import device, resolved
from prmflow.model.encoder import Encoder
from prmflow.model.scores import ScoringConfig, Solution

WARM_UP: Solution = ("What is 2 + 3?", ["It is 5."])
PROFILED_OPERATORS = 6
MAX_MEAN_DIFFERENCE = 0.03


@torch.inference_mode()
def plain_seconds(arguments: argparse.Namespace, solutions: list[Solution]) -> float:
    source = ModelSource(arguments.backbone, "main", "--backbone")
    network = source.load(AutoModel, dtype=harness.precision()).to(device())
    encoder = Encoder(
        AutoTokenizer.from_pretrained(arguments.model), replace(ScoringConfig.load(arguments.model), readout="mean")
    )
    warm_up, *inputs = (
        torch.tensor([encoder.encode(*each)[0].tokens], device=device()) for each in (WARM_UP, *solutions)
    )
    network(warm_up, use_cache=False)
    with harness.timed("transformers") as timing:
        for tokens in inputs:
            network(tokens, use_cache=False)
    return timing.seconds


def profile(model: RewardModel, solution: Solution) -> dict[str, float]:
    with torch.profiler.profile() as recording:
        model.score(*solution)
    times = {each.key: each.self_cpu_time_total for each in recording.key_averages()}
    dearest = sorted(times, key=times.__getitem__, reverse=True)[:PROFILED_OPERATORS]
    return {name: round(times[name] / sum(times.values()), 3) for name in dearest}


def compare(arguments: argparse.Namespace) -> Record:
    rows = [row.fields for row in read_file(public_file("processbench/gsm8k.json"))]
    solutions = [(row["problem"], row["steps"]) for row in random.Random(0).sample(rows, arguments.solutions)]
    theirs = plain_seconds(arguments, solutions)

    model = RewardModel.load(arguments.model, precision="auto")
    model.score(*WARM_UP)
    with harness.timed("prmflow") as ours:
        scored = [model.score(*each) for each in solutions]
    shares = profile(model, solutions[0])

    model = RewardModel.load(arguments.model, precision="fp32")
    pairs = list(zip(scored, model.score_many(solutions), strict=True))
    gaps = [abs(a - b) for own, exact in pairs for a, b in zip(own.scores, exact.scores, strict=True)]
    harness.require(fmean(gaps) <= MAX_MEAN_DIFFERENCE, f"Scores differ from fp32's by {fmean(gaps)} on average")
    return {
        "solutions": len(solutions),
        "mean_difference_from_fp32": fmean(gaps),
        "largest_difference_from_fp32": max(gaps),
        "same_first_error_as_fp32": sum(own.first_error == exact.first_error for own, exact in pairs),
        "profile": shares,
        "prmflow": {"seconds": ours.seconds, "precision": resolved("auto")},
        "transformers": {"seconds": theirs},
        "ratio": theirs / ours.seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="FOLDER", help="The model of a `verifier` workspace.")
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM3-3B", help="That model's. Default: %(default)s.")
    parser.add_argument("--solutions", type=harness.positive, default=6, help="Default: %(default)s.")
    harness.run(parser, compare)
