"""Labelled steps a second against TRL 1.13's PRMTrainer: on PRM800K phase 1 (`ratio`), and on the demo's trees.

Both sides train the same backbone on the same tokens and hard labels, with frozen embeddings. A step counts once,
however many of TRL's rows repeat it. An epoch of TRL's would take hours on a CPU, so each side is timed on batches
spread evenly from its shortest to its longest, and is credited with their share of its epoch's tokens.
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import harness
import numpy as np
import torch
from backbones import add_shape_option, save_random_model
from public import public_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl_side import labelled_prefixes, spread, time_trl, tokenised

from prmflow.annotators.annotator import Models
from prmflow.annotators.run import annotate_tree
from prmflow.config.data_stages import Mutation, PrepareParams
from prmflow.config.document import load_preset, validate
from prmflow.config.hub import backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.labels import merged, solutions_of
from prmflow.core.problem import Problem
from prmflow.core.progress import note
from prmflow.core.tree import Tree
from prmflow.data.builtin import builtin_problems
from prmflow.data.collection import Collection, read_sources
from prmflow.data.sources import read_file
from prmflow.data.splits import split
from prmflow.data.step_labels import read_trl
from prmflow.data.writers import write_trl
from prmflow.domains.math.problems import MathDomain
from prmflow.hardware.devices import has_bf16
from prmflow.model.encoder import Encoder
from prmflow.model.packing import PackedRow, marked_logits
from prmflow.model.scores import ScoringConfig
from prmflow.sampling.sampler import sampled_tree
from prmflow.training.backbone import load_backbone
from prmflow.training.examples import Examples, build_examples
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_sampler

PARAMS = TrainParams(loss="hard", max_length=8192, micro_batch_tokens=4096)
ON_GPU = {"batch_size": 16, "zero_stage": "auto"}
"""As in the gsm8k preset."""
STEPS_CHECKED = 6
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def prm800k() -> list[Tree]:
    rows = read_file(public_file("prm800k/phase1_test.jsonl"))
    return read_sources([rows], PrepareParams(), MathDomain(), "PRM800K").labelled


async def demo_trees(problems: int) -> list[Tree]:
    """They come from the checkout's sample store, so after `make demo` or one run of this they cost nothing."""
    params = validate(load_preset("demo"))
    search_alone = params.annotate.model_copy(update={"mutation": Mutation()})  # Mutants would flatter prefix sharing.
    training = split(Collection(builtin_problems(params.prepare.builtin)), params.prepare).problems["train"]

    async def grown(problem: Problem) -> Tree:
        tree = await sampled_tree(problem, policy, params.generate.samples.train)
        return (await annotate_tree(tree, Models(policy, policy.domain), search_alone)).tree

    note("Reading or sampling the demo's trees")
    async with open_sampler(params, Workspace(harness.CHECKOUT).journals) as policy:
        return await asyncio.gather(*map(grown, training[:problems]))


def path_to(row: PackedRow, place: int) -> tuple[int, ...]:
    return tuple(row.tokens[np.flatnonzero(row.reach[: place + 1] > place)].tolist())


@torch.no_grad()
def largest_difference(network: Any, row: PackedRow) -> float:
    """Between a step's score in the packed row, and in a row of its own as TRL has it."""
    packed = marked_logits(network, [row], branching=True)[0].sigmoid()
    gaps = []
    for index in spread(range(len(row.marks)), STEPS_CHECKED / len(row.marks)):
        alone = network(torch.tensor([path_to(row, row.marks[index, 0])], device=network.device)).logits[0, -1]
        gaps.append(abs(alone.float().sigmoid() - packed[index]).item())
    return float(max(gaps))


def time_prmflow(examples: Examples, params: TrainParams, tokens: int) -> Record:
    from prmflow.training.trainer import Trainer, choose_zero_config

    ordered = sorted(examples.problems, key=lambda bundles: sum(len(row) for [row] in bundles))
    epoch, network = examples.counts["tokens_per_epoch"], load_backbone(params, DTYPES[params.precision])
    chosen = spread(ordered, tokens / epoch)
    steps = [
        [bundle for each in chosen[first : first + params.batch_size] for bundle in each]
        for first in range(0, len(chosen), params.batch_size)
    ]
    trainer = Trainer(network, params, choose_zero_config(params, "none"), total_steps=2 * len(steps))
    for bundles in steps if torch.cuda.is_available() else ordered[:1]:  # Afterwards the head is no longer zero.
        trainer.step(bundles, examples)
    gap = largest_difference(network, ordered[len(ordered) // 8][0][0])
    harness.require(gap <= harness.tolerance(network.dtype), f"Two scores of one step differ by {gap}")
    with harness.timed("prmflow's trainer") as timing:
        for bundles in steps:
            trainer.step(bundles, examples)
    trainer.engine.destroy()
    timed = sum(len(row) for bundles in chosen for [row] in bundles)
    return {"epoch_tokens": epoch, "tokens_timed": timed, "seconds": timing.seconds}


def inputs(trees: Sequence[Tree], tokenizer: Any) -> tuple[Examples, list[Record]]:
    """prmflow's examples and TRL's rows, which must hold the same labels on the same tokens."""
    written = [write_trl(solution, "positive") for tree in merged(trees) for solution in solutions_of(tree)]
    examples = build_examples(
        merged(map(read_trl, written)), Encoder(tokenizer, ScoringConfig()), PARAMS, branching=True
    )
    # As prmflow does, a line break ends the question, and no step has white space around it.
    lines = [
        {"prompt": f"{row['prompt'].strip()}\n", "completions": [*map(str.strip, row["completions"])]}
        for row in written
    ]
    rows = tokenised([row | changes for row, changes in zip(written, lines, strict=True)], tokenizer)
    labels = {
        (path_to(row, place), examples.targets[number])
        for bundles in examples.problems
        for [row] in bundles
        for place, number in row.marks
    }
    harness.require(labels == labelled_prefixes(rows), "The two sides have different tokens or labels")
    return examples, rows


@contextmanager
def one_rank() -> Iterator[None]:
    from prmflow.training.rank import process_group

    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "PRMFLOW_RENDEZVOUS": f"file://{folder}/rank"}
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        with process_group():
            yield


def compare(arguments: argparse.Namespace) -> Record:
    harness.require_peer("trl")
    precision = arguments.precision or ("bf16" if has_bf16() else "fp32")
    if precision == "bf16" and not has_bf16():
        raise InputError("This machine would emulate bf16, which nobody trains in. Give --precision fp32.")
    params = PARAMS.model_copy(update={"precision": precision} | (ON_GPU if arguments.device == "cuda" else {}))
    with tempfile.TemporaryDirectory() as folder:
        if arguments.shape:
            save_random_model(arguments.shape, AutoModelForCausalLM, Path(folder))
            params = params.model_copy(update={"backbone": folder})
        return both_sides(params, arguments.tokens, arguments.own_problems)


def both_sides(params: TrainParams, timed_tokens: int, own_problems: int) -> Record:
    tokenizer, dtype = backbone_source(PARAMS).load(AutoTokenizer), DTYPES[params.precision]
    sets = {
        "prm800k": (*inputs(prm800k(), tokenizer), timed_tokens),
        "own_trees": (*inputs(asyncio.run(demo_trees(own_problems)), tokenizer), timed_tokens // 2),
    }
    # TRL goes first: in a process group it would wrap its model in DDP, which one process has no use for.
    note("Timing TRL's trainer")
    theirs = {name: time_trl(rows, tokenizer, params, tokens, dtype) for name, (_, rows, tokens) in sets.items()}
    with one_rank():
        ours = {name: time_prmflow(examples, params, tokens) for name, (examples, _, tokens) in sets.items()}
    figures: Record = {"precision": params.precision}
    for name, (_, rows, _) in sets.items():
        steps = len(labelled_prefixes(rows))
        for side in (ours[name], theirs[name]):
            side["steps_per_second"] = steps * side["tokens_timed"] / side["epoch_tokens"] / side["seconds"]
        figures[name] = {"labelled_steps": steps, "prmflow": ours[name], "trl": theirs[name]}
    public, own = (ours[name]["steps_per_second"] / theirs[name]["steps_per_second"] for name in sets)
    return figures | {"ratio_own_trees": own, "ratio": public}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=harness.positive, default=12000, help="Timed on PRM800K; half on own trees.")
    parser.add_argument("--own-problems", type=harness.positive, default=40, help="Of the demo's 40.")
    parser.add_argument("--precision", choices=DTYPES, help="Of both sides. Default: bf16 where it is native.")
    add_shape_option(parser)
    harness.run(parser, compare)
