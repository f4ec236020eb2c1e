"""A policy whose mistakes are known: a wrong step says "Oops", and a solution with one ends wrong."""

import random

from prmflow.core.tree import Rollout
from prmflow.model.scores import ScoringConfig, StepProbabilities

MISTAKE = "Oops"
GOLD = "7"


def continue_solution(worked_steps, answer, start, rng, error_rate=0.3):
    """Rewords the worked steps that `start` has not reached yet, and ends with an answer."""
    steps = [
        f"{MISTAKE if rng.random() < error_rate else rng.choice(['Well', 'So', 'Next'])}, {step}\n"
        for step in worked_steps[len(start) :]
    ]
    is_wrong = MISTAKE in "".join([*start, *steps])
    return [*steps, f"The answer is {int(answer) + is_wrong * rng.randint(1, 2)}.\n"]


class SimulatedPolicy:
    def __init__(self, depth=3, error_rate=0.3):
        self.depth, self.error_rate = depth, error_rate
        self.calls = []
        self.tokens = 0

    async def sample(self, problem, start, visits, *, one_step=False):
        self.calls.append((start, visits))
        return [self._rollout(problem, start, visit, one_step) for visit in visits]

    def _rollout(self, problem, start, visit, one_step):
        rng = random.Random(repr((problem.question, start, visit)))
        worked = [f"step {index} by way {rng.randrange(1000)}" for index in range(self.depth)]
        steps = continue_solution(worked, GOLD, start, rng, self.error_rate)
        if one_step and len(steps) > 1:
            self.tokens += 10
            return Rollout(start, (steps[0],), "step", 10, "simulated", visit, one_step=True)
        answer = steps[-1].split()[-1].rstrip(".")
        self.tokens += 10 * len(steps)
        correct = answer == problem.answer if problem.answer else None
        return Rollout(start, tuple(steps), "finished", 10 * len(steps), "simulated", visit, answer, correct, one_step)


class Oracle:
    """A scorer and a judge that know the mistakes."""

    def __init__(self, good=0.9):
        self.good = good

    async def score(self, question, steps):
        scores = [1 - self.good if MISTAKE in "".join(steps[: end + 1]) else self.good for end in range(len(steps))]
        return ScoringConfig().read(StepProbabilities(scores, []))

    async def first_error(self, problem, steps):
        return planted_error(steps)


def planted_error(steps):
    return next((index for index, step in enumerate(steps) if MISTAKE in step), -1)


def rollout(start, steps, correct, end="finished", tokens=10, visit=0):
    """A rollout from strings in which each character is a step."""
    return Rollout(tuple(start), tuple(steps), end, tokens, "simulated", visit, None, correct)
