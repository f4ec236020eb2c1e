"""`adaptive` against bisection with the real 360M policy, on built-in problems with one planted wrong step.

All start from the same samples and are charged for what they draw after that. `ratio` is bisection's generated tokens
for each planted error found, over the row's. With `--model`, `guided` is `adaptive` with that selector, and `misled`
has its scores in a random order.
"""

import argparse
import asyncio
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
from mistakes import plant, plantable_problems
from policies import PARAMS, sampled_trees

from prmflow.annotators.adaptive import locate
from prmflow.annotators.annotator import Annotation, Models
from prmflow.annotators.omegaprm import find_first_errors
from prmflow.config.data_stages import AnnotateParams, OmegaPrm
from prmflow.core.files import Record
from prmflow.core.tree import ROOT, Rollout, Tree
from prmflow.evaluation.intervals import mean_estimate
from prmflow.model.scores import Scored, Scorer
from prmflow.workspace.models import folder_scorer, open_sampler

SAMPLES, SETTINGS = 4, AnnotateParams(budget=1000, rollouts_per_probe=8, omegaprm=OmegaPrm(max_searches=1))


@dataclass
class Shuffled:
    scorer: Scorer

    async def score(self, question: str, steps: Sequence[str]) -> Scored:
        scored = await self.scorer.score(question, steps)
        return replace(scored, scores=random.Random(question).sample(scored.scores, len(scored.scores)))


async def search(method: str, tree: Tree, models: Models) -> tuple[bool, int]:
    path, place, answer = plant(tree.problem)
    solution = Rollout(ROOT, path, "finished", 0, "planted", SAMPLES, answer, answer == tree.problem.answer)
    annotation = Annotation(Tree(tree.problem, [*tree.rollouts, solution]), models, SETTINGS)
    annotation.solutions = annotation.solutions[-1:]
    if method == "omegaprm":
        found = [len(node) - 1 for node in await find_first_errors(annotation, SETTINGS)]
    else:
        rates = await locate(annotation, annotation.solutions[0], SETTINGS)
        found = [] if rates is None else [len(rates)]
    return found == [place], annotation.counts["tokens"]


async def measure(trees: Sequence[Tree], rows: Mapping[str, Models]) -> Record:
    hits, costs, figures = {}, {}, {}
    for method, models in rows.items():
        with harness.timed(method):
            results = await asyncio.gather(*(search(method, tree, models) for tree in trees))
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


async def compare(arguments: argparse.Namespace, journals: Path) -> Record:
    async with open_sampler(PARAMS, journals) as policy:
        trees = await sampled_trees(plantable_problems(arguments.problems), policy, SAMPLES)
        trees = [tree for tree in trees if tree.tally(ROOT).wins]  # The question filter.
        harness.require(bool(trees), "The policy solved no problem (raise --problems)")
        rows = dict.fromkeys(["omegaprm", "adaptive"], plain := Models(policy, policy.domain))
        if not arguments.model:
            return await measure(trees, rows)
        async with folder_scorer(arguments.model, PARAMS) as scorer:
            rows |= {"guided": replace(plain, selector=scorer), "misled": replace(plain, selector=Shuffled(scorer))}
            return await measure(trees, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=harness.positive, default=120, help="Default: %(default)s.")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="A model that never saw the built-in problems.")
    with TemporaryDirectory() as folder:  # The rows share their rollouts, so that chance parts them less.
        harness.run(parser, lambda arguments: asyncio.run(compare(arguments, Path(folder))))
