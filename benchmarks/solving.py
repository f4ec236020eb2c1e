"""What a workspace's backbone gets by solving the held-out problems itself, greedily and in the policy's prompt.

Where the backbone is larger than the policy, this is what reranking has to be set beside.
"""

import argparse
import asyncio
from pathlib import Path

import harness

from prmflow.core.files import Record
from prmflow.core.tree import ROOT, Tree, read_trees
from prmflow.evaluation.held_out import sets_of
from prmflow.evaluation.intervals import mean_estimate
from prmflow.sampling.sampler import generate_trees
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_sampler


async def solve(arguments: argparse.Namespace) -> Record:
    workspace, figures = Workspace(arguments.workspace), {}
    params = workspace.params()
    backbone = params.policy.greedy().model_copy(
        update={"model": params.train.backbone, "revision": params.train.revision}
    )
    params = params.model_copy(update={"policy": backbone})
    async with open_sampler(params, workspace.journals) as policy:
        for split in ("test", "extra"):
            for name, trees in sets_of(split, read_trees(workspace.samples(split))).items():
                problems, drawn = [tree.problem for tree in trees[: arguments.problems]], list[Tree]()
                await generate_trees(
                    problems, 1, policy, drawn.append, concurrency=len(problems), title=f"solve {name}"
                )
                solved = [float(tree.tally(ROOT).wins) for tree in drawn]
                figures[name] = {"problems": len(solved), **mean_estimate(solved).named("accuracy")}
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="One that has been run.")
    parser.add_argument("--problems", type=harness.positive, help="Of each set. Default: all.")
    harness.run(parser, lambda arguments: asyncio.run(solve(arguments)))
