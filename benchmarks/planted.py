"""`adaptive` against bisection with the real 360M policy, on built-in problems with one planted wrong step.

All start from the same samples and are charged for what they draw after that. `ratio` is bisection's generated tokens
for each planted error found, over the row's. With `--model`, a `guided` row mixes that model's guess into the prior of
`adaptive`, by the share in its name. A `misled` row has the same guess in a random order.
"""

import argparse
import asyncio
import random
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
import numpy as np
from mistakes import plant, plantable_problems
from policies import PARAMS, sampled_trees

from prmflow import RewardModel
from prmflow.annotators.adaptive import Array, locate
from prmflow.annotators.annotator import Annotation, Models
from prmflow.annotators.omegaprm import find_first_errors
from prmflow.config.data_stages import AnnotateParams, OmegaPrm
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Rollout, Tree
from prmflow.data.near_duplicates import FINGERPRINTS, Fingerprints
from prmflow.domains.math.problems import MathDomain
from prmflow.evaluation.intervals import mean_estimate
from prmflow.sampling.sampler import Sampler
from prmflow.workspace.models import open_sampler

SAMPLES, SETTINGS = 4, AnnotateParams(budget=1000, rollouts_per_probe=8, omegaprm=OmegaPrm(max_searches=1))
TRUSTS = (0.3, 0.65)


def first_error_chances(model: RewardModel, problem: Problem) -> Array:
    """Given that the solution is wrong."""
    right = np.array(model.score(problem.question, list(plant(problem)[0])).scores).clip(1e-6, 1 - 1e-6)
    chances = right.cumprod() / right * (1 - right)
    return np.asarray(chances / chances.sum())


def guided_priors(model: RewardModel, trees: Sequence[Tree]) -> dict[str, list[Array | float]]:
    rng, guesses = random.Random(0), [first_error_chances(model, tree.problem) for tree in trees]
    shuffled = [np.array(rng.sample(list(each), len(each))) for each in guesses]
    return {
        f"{name} {trust}": [trust * each + (1 - trust) / len(each) for each in own]
        for name, own in (("guided", guesses), ("misled", shuffled))
        for trust in TRUSTS
    }


async def search(method: str, tree: Tree, prior: Array | float, policy: Sampler) -> tuple[bool, int]:
    path, place, answer = plant(tree.problem)
    solution = Rollout(ROOT, path, "finished", 0, "planted", SAMPLES, answer, answer == tree.problem.answer)
    annotation = Annotation(Tree(tree.problem, [*tree.rollouts, solution]), Models(policy, MathDomain()), SETTINGS)
    annotation.solutions = annotation.solutions[-1:]
    if method == "omegaprm":
        found = [len(node) - 1 for node in await find_first_errors(annotation, SETTINGS)]
    else:
        rates = await locate(annotation, annotation.solutions[0], SETTINGS, prior)
        found = [] if rates is None else [len(rates)]
    return found == [place], annotation.counts["tokens"]


async def compare(arguments: argparse.Namespace, journals: Path) -> Record:
    problems, hits, costs, figures = plantable_problems(arguments.problems), {}, {}, {}
    if arguments.model:
        seen = Fingerprints.load(arguments.model / FINGERPRINTS).seen(problems, PARAMS.prepare.near_duplicate)
        problems = [each for each in problems if each.id not in seen]
    async with open_sampler(PARAMS, journals) as policy:
        trees = await sampled_trees(problems, policy, SAMPLES)
        trees = [tree for tree in trees if tree.tally(ROOT).wins]  # The question filter.
        harness.require(bool(trees), "The policy solved no problem (raise --problems)")
        rows: dict[str, list[Array | float]] = {method: [1.0] * len(trees) for method in ("omegaprm", "adaptive")}
        if arguments.model:
            rows |= guided_priors(RewardModel.load(arguments.model), trees)
        for method, priors in rows.items():
            with harness.timed(method):
                results = await asyncio.gather(
                    *(search(method, *own, policy) for own in zip(trees, priors, strict=True))
                )
            hits[method] = [float(hit) for hit, _ in results]
            costs[method] = sum(spent for _, spent in results) / max(sum(hits[method]), 1)
            gains = [own - other for own, other in zip(hits[method], hits["omegaprm"], strict=True)]
            figures[method] = {
                **mean_estimate(hits[method]).named("accuracy"),
                **mean_estimate(gains, lowest=-1.0).named("accuracy_gain"),
                "tokens_per_error_found": costs[method],
                "ratio": costs["omegaprm"] / max(costs[method], 1),
            }
    return {"solutions": len(trees), **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=harness.positive, default=120, help="Default: %(default)s.")
    parser.add_argument(
        "--model", type=Path, metavar="FOLDER", help="A trained model. Problems that it saw are left out."
    )
    with TemporaryDirectory() as folder:  # The rows share their rollouts, so that chance parts them less.
        harness.run(parser, lambda arguments: asyncio.run(compare(arguments, Path(folder))))
