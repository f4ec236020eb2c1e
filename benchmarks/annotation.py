"""Wall time of OmegaPRM on MAWPS: all problems at once, against one probe at a time, on one vLLM server.

Both sides grow the same trees with the same seeds. prmflow goes first, so the baseline finds the server's cache warm.
"""

import argparse
import asyncio
from collections import Counter
from collections.abc import Sequence

import harness
from policies import add_server_options, mawps, sampled_trees, served

from prmflow.annotators.annotator import Annotation, Models
from prmflow.annotators.run import annotate_tree
from prmflow.config.data_stages import AnnotateParams
from prmflow.config.params import Params
from prmflow.core.concurrency import for_each
from prmflow.core.files import Record
from prmflow.core.tree import Tree
from prmflow.workspace.models import open_sampler

SAMPLES, SETTINGS = 4, AnnotateParams(method="omegaprm", rollouts_per_probe=8, budget=16)


async def annotate(trees: Sequence[Tree], params: Params, at_once: int) -> tuple[list[Annotation], Record]:
    done: list[Annotation] = []
    async with open_sampler(params) as policy:
        with harness.timed(f"annotation, {at_once} at a time") as timing:
            await for_each(
                trees, lambda tree: annotate_tree(tree, Models(policy, policy.domain), SETTINGS), done.append, at_once
            )
    counts = sum((each.counts for each in done), Counter[str]())
    names = ("labelled_problems", "first_errors", "labels", "rollouts", "tokens")
    return done, {name: counts[name] for name in names} | {"seconds": timing.seconds}


async def compare(arguments: argparse.Namespace) -> Record:
    problems = mawps(arguments.problems)
    async with served(arguments) as params:
        async with open_sampler(params) as policy:
            trees = await sampled_trees(problems, policy, SAMPLES)
        together, ours = await annotate(trees, params, params.runtime.concurrency)
        in_turn, theirs = await annotate(trees, params, 1)
    harness.require(ours["rollouts"] > 0, "No problem had both a right and a wrong sample (raise --problems)")
    # In bf16 a sample depends on its batch, so the trees need not be equal.
    found = [[each.counts["first_errors"] / SETTINGS.budget for each in side] for side in (together, in_turn)]
    harness.require_as_good(found[0], found[1], "finding first errors")
    harness.require(ours["tokens"] >= 0.8 * theirs["tokens"], f"prmflow sampled much less ({ours}, {theirs})")
    equal = sum(a.tree.labels == b.tree.labels for a, b in zip(together, in_turn, strict=True))
    figures = {"problems": len(trees), "with_equal_labels": equal, "prmflow": ours, "one_probe_at_a_time": theirs}
    return figures | {"ratio": theirs["seconds"] / ours["seconds"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=harness.positive, default=32, help="Default: %(default)s.")
    add_server_options(parser)
    harness.run(parser, lambda arguments: asyncio.run(compare(arguments)))
