"""First-error F1 on built-in problems, each once with its worked solution and once with a planted wrong step.

Each model's threshold is tuned on a quarter of the problems, and F1 is measured on the rest. `f1_lead` is its paired
difference from the first model, and `chance_f1` is what guessing gets.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import harness
import numpy as np
from mistakes import KINDS, plant, plantable_problems, unseen_problems

from prmflow.annotate.annotation import labels_up_to
from prmflow.evaluation.cases import score_cases
from prmflow.evaluation.first_errors import first_error_threshold, measure_first_errors
from prmflow.evaluation.step_metrics import Statistic, first_error_f1, harmonic_mean
from prmflow.files import Record
from prmflow.problem import Problem
from prmflow.reward.loading import load_folder
from prmflow.tree import Tree

SHOWN = ("problems", "threshold", "error_accuracy", "correct_accuracy", "f1", "f1_low", "f1_high")


def labelled(problems: Sequence[Problem], kind: str) -> list[Tree]:
    return [
        Tree(problem, labels=labels_up_to(steps, place, "planted"))
        for problem in problems
        for steps, place in ((tuple(problem.extra["steps"]), -1), plant(problem, kind)[:2])
    ]


def chance_f1(problems: Sequence[Problem]) -> float:
    """Of blaming a random working step, in the share of the solutions that gives the best F1."""
    lucky = np.mean([1 / len(problem.extra["steps"][:-1]) for problem in problems])
    blamed = np.linspace(0, 1, 1001)
    return float(harmonic_mean(blamed * lucky, 1 - blamed).max())


def compare(arguments: argparse.Namespace) -> Record:
    problems = (unseen_problems if arguments.unseen else plantable_problems)(arguments.problems)
    first: dict[str, Statistic] = {}
    tuned_on = {problem.id for problem in problems[: len(problems) // 4]}
    figures: Record = {kind: {} for kind in KINDS}
    for folder in arguments.models:
        model = load_folder(folder, fast=True)
        for kind in KINDS:
            cases = score_cases(labelled(problems, kind), model, f"{folder}, wrong {kind}")
            threshold = first_error_threshold([case for case in cases if case.id in tuned_on], model.card)
            card = replace(model.card, threshold=threshold or model.card.threshold)
            cases = [case for case in cases if case.id not in tuned_on]
            row = {name: value for name, value in measure_first_errors(cases, card).items() if name in SHOWN}
            if f1 := first_error_f1(cases, card):
                figures[kind][str(folder)] = row | (f1 - first.setdefault(kind, f1)).interval("f1_lead")
    return figures | {"chance_f1": chance_f1([problem for problem in problems if problem.id not in tuned_on])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="FOLDER", help="Trained models, the baseline first.")
    parser.add_argument("--problems", type=harness.positive, default=200, help="Default: %(default)s.")
    parser.add_argument("--unseen", action="store_true", help="For models that were trained on built-in problems.")
    harness.run(parser, compare)
