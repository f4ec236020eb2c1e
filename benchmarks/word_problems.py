"""How often a model's `first_error` names a planted error, and passes the right solution, on new word problems."""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import harness
from ruamel.yaml import YAML

from prmflow import RewardModel
from prmflow.core.files import Record
from prmflow.evaluation.intervals import mean_estimate

RIGHT_OR_WRONG = re.compile(r"\{([^{}|]*)\|([^{}|]*)\}")


class WordProblem(NamedTuple):
    question: str
    right: list[str]
    wrong: list[str]
    first_error: int


def word_problems(part: str) -> list[WordProblem]:
    problems = []
    for question, *steps in YAML(typ="safe").load(Path(__file__).with_suffix(".yaml"))[part]:
        right, wrong = ([RIGHT_OR_WRONG.sub(side, step) for step in steps] for side in (r"\1", r"\2"))
        problems.append(
            WordProblem(question, right, wrong, [a == b for a, b in zip(right, wrong, strict=True)].index(False))
        )
    return problems


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, nargs="+", metavar="FOLDER", help="Trained models.")
    parser.add_argument("--part", choices=("test", "development"), default="test", help="Default: %(default)s.")


def measure(model: RewardModel, problems: list[WordProblem], separator: str) -> Record:
    """The steps are joined into one text. An error counts as found if the step that is named holds it."""
    replies = [(each.question, separator.join(steps)) for each in problems for steps in (each.right, each.wrong)]
    scored = [model.score(*reply) for reply in replies]
    found = [
        own.first_error >= 0 and each.wrong[each.first_error] in own.steps[own.first_error]
        for each, own in zip(problems, scored[1::2], strict=True)
    ]
    passed = [own.first_error < 0 for own in scored[::2]]
    return mean_estimate(found).named("found") | mean_estimate(passed).named("passed")


def compare(arguments: argparse.Namespace) -> Record:
    problems, figures = word_problems(arguments.part), Record()
    for folder in arguments.models:
        model = RewardModel.load(folder)
        figures[str(folder)] = {"lines": measure(model, problems, "\n"), "one_line": measure(model, problems, " ")}
    return {"problems": len(problems)} | figures


if __name__ == "__main__":
    add_options(parser := argparse.ArgumentParser(description=__doc__))
    harness.run(parser, compare)
