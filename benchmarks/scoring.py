"""Scoring 4 candidates at each step of ProcessBench's GSM8K solutions: prmflow's scorer, which keeps each prefix,
against reading every candidate from its start, in batches of like length.

The candidates are a solution's own next step and three steps of other solutions. The search goes on from the first.
"""

import argparse
import asyncio
import random
from collections.abc import Iterator
from itertools import count

import harness
from backbones import add_shape_option
from public import public_file
from rereading import Rereader, add_model_option, reward_model

from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.data.sources import read_file
from prmflow.hardware.devices import compute
from prmflow.model.batcher import Batcher
from prmflow.model.local import LocalBackend, load_incremental
from prmflow.model.scores import Solution

CANDIDATES = 4


def depths(solutions: int) -> Iterator[list[Solution]]:
    """The candidates of all solutions, one depth after another."""
    rows, rng = [row.fields for row in read_file(public_file("processbench/gsm8k.json"))], random.Random(0)
    others = [step for row in rows for step in row["steps"]]
    rng.shuffle(rows)
    for depth in count():
        if not (going := [row for row in rows[:solutions] if depth < len(row["steps"])]):
            return
        yield [
            (row["problem"], [*row["steps"][:depth], step])
            for row in going
            for step in (row["steps"][depth], *rng.sample(others, CANDIDATES - 1))
        ]


def warm_up(device: str) -> list[Solution]:
    """On a GPU it fills whole batches, since each size of matrix loads its own kernels."""
    count = 256 if device == "cuda" else 1
    return [(f"What is {n} + 3?", [f"It is {n + 3}. " * (1 + n % 40)]) for n in range(count)]


async def compare(arguments: argparse.Namespace) -> Record:
    if arguments.model and arguments.shape:
        raise InputError("Give --model or --shape, and not both.")
    levels = list(depths(arguments.solutions))
    with reward_model(arguments.model, arguments.shape) as source:
        model = await compute(lambda: load_incremental(source, fast=True))
        scorer, rereader = Batcher(LocalBackend(model)), await Rereader.start(source)
        unseen = warm_up(arguments.device)
        await asyncio.gather(scorer.probabilities(unseen), rereader.last_scores(unseen))
        model.reader.tokens_read = rereader.tokens_read = 0
        with harness.timed("prmflow's scorer") as ours:
            kept = [await asyncio.gather(*(scorer.score(*each) for each in level)) for level in levels]
        with harness.timed("re-reading") as theirs:
            reread = [score for level in levels for score in await rereader.last_scores(level)]
    scores = [scored.scores[-1] for level in kept for scored in level]
    gap = max(abs(a - b) for a, b in zip(scores, reread, strict=True))
    harness.require(gap <= harness.tolerance(), f"Two scores of one step differ by {gap}")
    return {
        "candidates": len(scores),
        "largest_difference": gap,
        "prmflow": {"tokens": model.reader.tokens_read, "seconds": ours.seconds},
        "rereading": {"tokens": rereader.tokens_read, "seconds": theirs.seconds},
        "ratio": theirs.seconds / ours.seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--solutions", type=harness.positive, default=12, help="Default: %(default)s.")
    add_model_option(parser)
    add_shape_option(parser)
    harness.run(parser, lambda arguments: asyncio.run(compare(arguments)))
