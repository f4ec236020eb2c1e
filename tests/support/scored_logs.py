"""Logs whose steps are their own scores."""

from prmflow.core.labels import whole_solution
from prmflow.core.problem import Problem
from prmflow.core.tree import LOG, Label, Tree
from prmflow.model.scores import StepProbabilities
from support.scorers import scored_solutions


class Literal:
    """Reads each step's score from the step, and has room for `context` steps."""

    def __init__(self, context=None):
        self.context = context

    def probabilities(self, solutions):
        return [StepProbabilities(list(map(float, steps[: self.context])), []) for _, steps in solutions]


def log(name, steps, outcome=None, labels=(), source=LOG, **columns):
    """Each name is a family of its own."""
    path = tuple(map(str, steps))
    own = [Label(path[:depth], value, 0, source) for depth, value in enumerate(labels, start=1) if value is not None]
    problem = Problem(f"Question {name}", "", {"group": str(name)} | columns)
    return Tree(problem, [whole_solution(path, LOG, outcome)], own)


def scored(*trees, context=None):
    return scored_solutions(trees, Literal(context))
