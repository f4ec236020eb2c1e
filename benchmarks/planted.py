"""`adaptive` against bisection with the real 360M policy, on built-in problems with one planted wrong step.

Both start from the same samples and are charged for what they draw after that. `ratio` is that of the generated
tokens for each planted error found.
"""

import argparse
import asyncio

import harness
from mistakes import plant, plantable_problems
from policies import PARAMS, sampled_trees

from prmflow.annotators.adaptive import locate
from prmflow.annotators.annotator import Annotation, Models
from prmflow.annotators.omegaprm import find_first_errors
from prmflow.config.data_stages import AnnotateParams, OmegaPrm
from prmflow.core.completions import Policy
from prmflow.core.files import Record
from prmflow.core.tree import ROOT, Rollout, Tree
from prmflow.domains.math.problems import MathDomain
from prmflow.evaluation.intervals import mean_estimate
from prmflow.workspace.models import open_sampler

SAMPLES, SETTINGS = 4, AnnotateParams(budget=1000, rollouts_per_probe=8, omegaprm=OmegaPrm(max_searches=1))


async def search(method: str, tree: Tree, policy: Policy) -> tuple[bool, int]:
    path, place, answer = plant(tree.problem)
    solution = Rollout(ROOT, path, "finished", 0, "planted", SAMPLES, answer, answer == tree.problem.answer)
    annotation = Annotation(Tree(tree.problem, [*tree.rollouts, solution]), Models(policy, MathDomain()), SETTINGS)
    annotation.solutions = annotation.solutions[-1:]
    if method == "omegaprm":
        found = [len(node) - 1 for node in await find_first_errors(annotation, SETTINGS)]
    else:
        rates = await locate(annotation, annotation.solutions[0], SETTINGS)
        found = [] if rates is None else [len(rates)]
    return found == [place], annotation.counts["tokens"]


async def compare(arguments: argparse.Namespace) -> Record:
    hits, figures = {}, {}
    async with open_sampler(PARAMS) as policy:
        trees = await sampled_trees(plantable_problems(arguments.problems), policy, SAMPLES)
        trees = [tree for tree in trees if tree.tally(ROOT).wins]  # The question filter.
        harness.require(bool(trees), "The policy solved no problem (raise --problems)")
        for method in ("omegaprm", "adaptive"):
            with harness.timed(method):
                results = await asyncio.gather(*(search(method, tree, policy) for tree in trees))
            hits[method], tokens = [float(hit) for hit, _ in results], sum(spent for _, spent in results)
            cost = tokens / max(sum(hits[method]), 1)
            figures[method] = mean_estimate(hits[method]).named("accuracy") | {"tokens_per_error_found": cost}
    ratio = figures["omegaprm"]["tokens_per_error_found"] / figures["adaptive"]["tokens_per_error_found"]
    differences = [own - other for own, other in zip(hits["adaptive"], hits["omegaprm"], strict=True)]
    gain = mean_estimate(differences, lowest=-1.0).named("accuracy_gain")
    return {"solutions": len(trees), **figures, **gain, "ratio": ratio}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=harness.positive, default=56, help="Default: %(default)s.")
    harness.run(parser, lambda arguments: asyncio.run(compare(arguments)))
