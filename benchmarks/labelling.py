"""Generated tokens for each first error found: `adaptive` against OmegaPRM's bisection with 8 rollouts a probe.

The policy is simulated, since only then is each prefix's true success rate known. A solution has 8 steps, and the root
succeeds at a rate from 0.1 to 0.9. Both annotators start from the same 8 samples and one wrong solution, and are
charged for what they draw after that. `ratio` is for steps of equal risk, with 3% of wrong prefixes ending right.
"""

import argparse
import asyncio
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

from prmflow.annotators.adaptive import adaptive
from prmflow.annotators.annotator import Annotation, Models
from prmflow.annotators.omegaprm import find_first_errors
from prmflow.config.data_stages import AnnotateParams, OmegaPrm
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Label, Node, Rollout, Tree
from prmflow.domains.math.problems import MathDomain

STEPS, SAMPLES, TOKENS_A_STEP = 8, 8, 20
PARAMS = AnnotateParams(budget=1000, rollouts_per_probe=8, omegaprm=OmegaPrm(max_searches=1))

RISKS: dict[str, Callable[[random.Random], list[float]]] = {
    "equal": lambda rng: [1.0] * STEPS,
    "uneven": lambda rng: [rng.expovariate(1) for _ in range(STEPS)],
    "one hard step": lambda rng: rng.sample([20.0, *[1.0] * (STEPS - 1)], STEPS),
}
"""How the root's risk is shared among the steps. `adaptive` has the first among its assumptions, and not the others."""


@dataclass(frozen=True)
class Simulation:
    survivals: list[float]
    """Each step's chance of being sound."""
    lucky: float
    seed: int

    def rate(self, node: Node) -> float:
        if first_error(node) is not None:
            return self.lucky
        rest = [1.0, *accumulate(self.survivals[len(node) :], lambda a, b: a * b)][-1]
        return rest + (1 - rest) * self.lucky

    async def sample(self, problem: Problem, start: Node, visits: range, *, one_step: bool = False) -> list[Rollout]:
        return [self.rollout(start, visit) for visit in visits]

    def rollout(self, start: Node, visit: int) -> Rollout:
        rng = random.Random(repr((self.seed, start, visit)))
        steps = tuple(f"{'+-'[rng.random() >= each]}{rng.getrandbits(32):08x}" for each in self.survivals[len(start) :])
        is_right = first_error(start + steps) is None or rng.random() < self.lucky
        return Rollout(start, steps, "finished", TOKENS_A_STEP * len(steps), "simulated", visit, "", is_right)


def first_error(node: Node) -> int | None:
    return next((index for index, step in enumerate(node) if step.startswith("-")), None)


def case(seed: int, risks: str, lucky: float) -> tuple[Simulation, Tree]:
    """Its samples pass the question filter, and the first wrong one is to be searched."""
    rng = random.Random(seed)
    root, shares = rng.uniform(0.1, 0.9), RISKS[risks](rng)
    while True:
        policy = Simulation([root ** (share / sum(shares)) for share in shares], lucky, rng.getrandbits(32))
        tree = Tree(Problem(str(seed), "1"), [policy.rollout(ROOT, visit) for visit in range(SAMPLES)])
        if tree.is_mixed(ROOT):
            return policy, tree


async def run(method: str, policy: Simulation, tree: Tree) -> tuple[bool, int, list[float]]:
    """Whether the first error was found, the tokens spent, and the errors of the solution's soft labels."""
    annotation = Annotation(tree, Models(policy, MathDomain()), PARAMS)
    annotation.solutions = [solution := next(each for each in annotation.solutions if not each.correct)]
    labels: list[Label]
    if method == "omegaprm":
        found = next((len(node) - 1 for node in await find_first_errors(annotation, PARAMS)), None)
        # A step that only this solution has passed is labelled 0 for that alone, which is no estimate of its rate.
        labels = [label for label in annotation.tree.rollout_labels() if label.visits > 1]
    else:
        labels = [label for label in await adaptive(annotation, PARAMS) if label.source == "adaptive"]
        found = min((len(each.node) - 1 for each in labels if not each.value), default=None)
    on_path = [each for each in labels if each.node == solution.path[: len(each.node)] != solution.path]
    errors = [each.value - policy.rate(each.node) for each in on_path]
    return found == first_error(solution.path), annotation.counts["tokens"], errors


async def compare(risks: str, lucky: float, solutions: int) -> dict[str, dict[str, float]]:
    figures = {}
    for method in ("omegaprm", "adaptive"):
        results = [await run(method, *case(seed, risks, lucky)) for seed in range(solutions)]
        found, errors = sum(right for right, _, _ in results), [error for _, _, own in results for error in own]
        figures[method] = {
            "accuracy": found / solutions,
            "tokens_per_error_found": sum(tokens for _, tokens, _ in results) / found,
            "label_bias": fmean(errors),
            "label_rmse": fmean(error**2 for error in errors) ** 0.5,
        }
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--solutions", type=int, default=1500)
    count = parser.parse_args().solutions
    results = {
        f"{risks}, {lucky:.0%} lucky": asyncio.run(compare(risks, lucky, count))
        for risks in RISKS
        for lucky in (0, 0.03, 0.1)
    }
    theirs, ours = results["equal, 3% lucky"].values()
    if ours["accuracy"] < theirs["accuracy"]:
        raise SystemExit(f"adaptive finds fewer errors, so its cost means nothing: {results}")
    print(json.dumps(results | {"ratio": theirs["tokens_per_error_found"] / ours["tokens_per_error_found"]}))
