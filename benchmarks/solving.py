"""What a workspace's backbone gets by solving the held-out problems itself, greedily and in the policy's prompt.

Where the backbone is larger than the policy, this is what reranking has to be set beside.
"""

import argparse
import asyncio
from pathlib import Path

import harness

from prmflow.core.files import Record
from prmflow.core.progress import Progress
from prmflow.core.tree import ROOT, read_trees
from prmflow.evaluation.intervals import named_interval
from prmflow.evaluation.scoring import sets_of
from prmflow.pipeline.workspace import Workspace
from prmflow.rollout.sampler import open_policy


async def solve(arguments: argparse.Namespace) -> Record:
    workspace, figures = Workspace(arguments.workspace), {}
    params = workspace.params()
    params = params.greedy().with_policy(model=params.train.backbone, revision=params.train.revision)
    async with open_policy(params, workspace.store) as policy:
        for split in ("test", "extra"):
            for name, trees in sets_of(split, read_trees(workspace.samples(split))).items():
                problems = [tree.problem for tree in trees[: arguments.problems]]
                with Progress(f"solve {name}", len(problems), "problems") as progress:
                    policy.on_rollouts = progress.advance
                    drawn = await asyncio.gather(*(policy.sample(each, ROOT, range(1)) for each in problems))
                solved = [float(bool(rollout.correct)) for [rollout] in drawn]
                figures[name] = {"problems": len(solved), **named_interval("accuracy", solved)}
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="One that has been run.")
    parser.add_argument("--problems", type=harness.positive, help="Of each set. Default: all.")
    harness.run(parser, lambda arguments: asyncio.run(solve(arguments)))
