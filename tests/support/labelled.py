"""Trees whose labels follow the simulated policy's planted mistakes."""

import random

from prmflow.core.tree import Tree, tree_writer
from support.simulated import MISTAKE, continue_solution, rollout


def labelled_trees(problems):
    trees, rng = [], random.Random(0)
    for problem in problems:
        solutions = [continue_solution(problem.extra["steps"][:-1], problem.answer, [], rng) for _ in range(5)]
        trees.append(Tree(problem, [rollout("", steps, MISTAKE not in "".join(steps)) for steps in solutions]))
        trees[-1].labels = trees[-1].rollout_labels()
    return trees


def saved(trees, path):
    with tree_writer(path) as write:
        for tree in trees:
            write(tree)
    return path
