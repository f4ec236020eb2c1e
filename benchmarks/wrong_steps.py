"""How often a model scores a right step above its wrong twin, on SVAMP problems of one operation.

The twin has a wrong result, or another operation that is worked out rightly. Each pair comes as a bare equation and in
a sentence. The problems are the last in the order of their ids, which no preset's limit reaches.
"""

import argparse
import json
import operator
import random
import re
from collections.abc import Iterator
from pathlib import Path

import harness
from public import public_file

from prmflow import RewardModel
from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.evaluation.intervals import pooled_estimate
from prmflow.inference.precision import resolved

ONE_OPERATION = re.compile(r"\( (\d+)\.0 ([-+*/]) (\d+)\.0 \)")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
CONFUSED_WITH = {"+": "-", "-": "+", "*": "+", "/": "*"}
WORDINGS = ("{}", "That comes to {}.")


def pairs() -> Iterator[tuple[Problem, str, dict[str, str]]]:
    """Each problem, its right equation, and the wrong ones by kind."""
    for row in json.loads(public_file("svamp/SVAMP.json").read_bytes()):
        if not (parts := ONE_OPERATION.fullmatch(row["Equation"])):
            continue
        a, sign, b = int(parts[1]), parts[2], int(parts[3])
        if (result := OPERATIONS[sign](a, b)) != row["Answer"]:
            continue
        other, (x, y) = CONFUSED_WITH[sign], sorted((a, b), reverse=True) if sign == "+" else (a, b)
        offset = random.Random(row["ID"]).choice([off for off in (-2, -1, 1, 2) if result + off > 0])
        wrong = {
            "result": f"{a} {sign} {b} = {result + offset}",
            "operation": f"{x} {other} {y} = {OPERATIONS[other](x, y)}",
        }
        if OPERATIONS[other](x, y) != result:
            yield Problem(f"{row['Body'].rstrip('.')}. {row['Question']}", ""), f"{a} {sign} {b} = {result}", wrong


def compare(arguments: argparse.Namespace) -> Record:
    chosen = sorted(pairs(), key=lambda pair: pair[0].id, reverse=True)[arguments.skip :][: arguments.problems]
    figures: Record = {"precision": resolved("auto"), "problems": len(chosen)}
    for folder in arguments.models:
        model = RewardModel.load(folder, precision="auto")
        wins = dict[str, list[list[bool]]](result=[], operation=[])
        for problem, right, wrong in chosen:
            steps = [wording.format(each) for each in (right, *wrong.values()) for wording in WORDINGS]
            scored = model.score_many((problem.question, [step]) for step in steps)
            scores = {step: each.scores[0] for step, each in zip(steps, scored, strict=True)}
            for kind, twin in wrong.items():
                wins[kind].append([scores[each.format(right)] > scores[each.format(twin)] for each in WORDINGS])
        wins["both"] = [a + b for a, b in zip(*wins.values(), strict=True)]
        figures[str(folder)] = {kind: pooled_estimate(own).named("won") for kind, own in wins.items()}
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="FOLDER", help="Trained models.")
    parser.add_argument("--problems", type=harness.positive, default=50, help="Default: %(default)s.")
    parser.add_argument("--skip", type=int, default=0, help="Pass over this many: 50 gives problems to tune on.")
    harness.run(parser, compare)
