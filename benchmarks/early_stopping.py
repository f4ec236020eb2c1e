"""How many samples `serve --policy-url` saves by stopping early, and what that costs in accuracy.

The 360M policy samples MAWPS problems, and a reward model scores them. The endpoint's rule is then replayed on many
orders of each problem's samples, and compared with selecting among all of them. `ratio` is the limit over the
samples drawn, for the weighted vote.
"""

import argparse
import asyncio
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import harness
from policies import PARAMS, mawps

from prmflow.core.files import Record
from prmflow.core.tree import Tree
from prmflow.evaluation.held_out import score_trees
from prmflow.evaluation.intervals import mean_estimate
from prmflow.evaluation.samples import ProblemSamples, read_samples, write_samples
from prmflow.model.batcher import Batcher
from prmflow.model.scores import ScoringConfig
from prmflow.registry.choice import ModelChoice
from prmflow.sampling.sampler import generate_trees
from prmflow.search.selection import RISK, SELECTIONS, Ballot, next_round, ranked
from prmflow.workspace.folder import Workspace
from prmflow.workspace.models import open_sampler

ORDERS = 50


async def sample_and_score(skip: int, count: int, samples: int, model: str) -> list[ProblemSamples]:
    trees = list[Tree]()
    async with open_sampler(PARAMS, Workspace(harness.CHECKOUT).journals) as policy:
        await generate_trees(mawps(skip + count)[skip:], samples, policy, trees.append, concurrency=4, title="sample")
    async with ModelChoice(Workspace.find(), model).open_backend() as backend:
        return [own for _, own in await score_trees(trees, count, policy.domain, Batcher(backend), "score")]


def replay(problem: ProblemSamples, limit: int, selection: str, risk: float) -> tuple[float, ...]:
    """The mean samples drawn, and the accuracy: of stopping early, of using all, and of always using half."""
    scoring, rng, results = ScoringConfig(aggregation="min"), random.Random(problem.id), []
    for _ in range(ORDERS):
        samples = rng.sample(problem.samples, limit)
        ballots, drawn = [Ballot(each.vote, each.score(scoring) or 0.0) for each in samples], 0
        while more := next_round(ballots[:drawn], limit, selection, risk):
            drawn += more
        picked = (samples[ranked(ballots[:count], selection)[0]] for count in (drawn, limit, limit // 2))
        results.append((drawn, *(each.correct for each in picked)))
    return tuple(map(fmean, zip(*results, strict=True)))


def measure(problems: Sequence[ProblemSamples], limit: int, selection: str, risk: float) -> Record:
    drawn, early, whole, half = zip(*(replay(each, limit, selection, risk) for each in problems), strict=True)
    figures = mean_estimate([each / limit for each in drawn]).named("share_drawn")
    figures |= mean_estimate(whole).named("accuracy_of_all")
    for name, own in (("change", early), ("change_with_a_fixed_half", half)):
        figures |= mean_estimate([a - b for a, b in zip(own, whole, strict=True)], lowest=-1.0).named(name)
    return figures


def compare(arguments: argparse.Namespace) -> Record:
    if not (file := arguments.scores).exists():
        sampling = sample_and_score(arguments.skip, arguments.problems, arguments.samples, arguments.model)
        write_samples(file, asyncio.run(sampling))
    problems = read_samples(file)
    limit = min(arguments.samples, *map(len, problems))
    figures = {selection: measure(problems, limit, selection, arguments.risk) for selection in SELECTIONS}
    return {
        "problems": len(problems),
        "samples": limit,
        **figures,
        "ratio": 1 / figures["weighted_vote"]["share_drawn"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", type=Path, help="Stored scores, as in outputs/scores. Made if it is missing.")
    parser.add_argument("--model", default="models:/prm@champion", help="Scores new samples. Default: %(default)s.")
    parser.add_argument("--problems", type=harness.positive, default=30, help="Default: %(default)s.")
    parser.add_argument("--skip", type=int, default=40, help="The rule was chosen on the first 40.")
    parser.add_argument("--samples", type=harness.positive, default=32, help="The limit. Default: %(default)s.")
    parser.add_argument("--risk", type=float, default=RISK, help="Default: the endpoint's, %(default)s.")
    harness.run(parser, compare)
