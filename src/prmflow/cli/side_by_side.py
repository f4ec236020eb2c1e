"""`prmflow models compare`."""

import asyncio
import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from textwrap import shorten

from prmflow.core.context import own_text
from prmflow.core.files import Record
from prmflow.core.progress import counted
from prmflow.evaluation.differences import Disagreement
from prmflow.evaluation.intervals import is_too_few
from prmflow.evaluation.label_metrics import LABEL_METRICS
from prmflow.pipeline.workspace import Workspace
from prmflow.registry.side_by_side import SideBySide, compare_models

TITLES = {"ranking": "right over wrong", "best_of_n": "best of N"} | {
    name: metric.title for name, metric in LABEL_METRICS.items()
}
MAX_STEPS_SHOWN = 12


def compare(a: str, b: str, as_json: bool, name: str | None) -> None:
    workspace = Workspace.current()
    models = [_in_full(each, name or workspace.params().registry.name) for each in (a, b)]
    found = asyncio.run(compare_models(workspace, models))
    print(json.dumps(_as_record(found), indent=2) if as_json else "\n".join(_lines(found)))


def _in_full(model: str, name: str) -> str:
    """A number or a bare alias names a version of the workspace's model."""
    if model.isdecimal():
        return f"models:/{name}/{model}"
    return f"models:/{name}@{model}" if re.fullmatch(r"[\w-]+", model) and not Path(model).is_dir() else model


def _lines(found: SideBySide) -> Iterator[str]:
    yield f"A is {found.names[0]}, and B is {found.names[1]}."
    if found.left_out:
        yield f"Left out of validation, as used for training or calibration: {counted(found.left_out, 'problems')}."
    yield f"\n{'In percent, with 95% intervals':<30}{'problems':>9}{'A':>22}{'B':>22}{'B - A':>25}"
    ahead, unsure = {"A": list[str](), "B": list[str]()}, []
    for metric, row in found.differences.items():
        title = TITLES.get(metric, metric.replace("_", " "))
        figures = f"{row.a.percent():>22}{row.b.percent():>22}{row.difference.percent('+'):>25}"
        yield f"  {title:<28}{row.problems:>9}{figures}"
        if is_too_few(row.difference.count or row.problems):
            unsure.append(title)
        elif row.difference.low > 0 or row.difference.high < 0:
            ahead["B" if row.difference.low > 0 else "A"].append(title)
    verdicts = [f"{model} is measurably better on {', '.join(titles)}." for model, titles in ahead.items() if titles]
    if not verdicts and len(unsure) < len(found.differences):
        verdicts.append("No difference is measurable.")
    if unsure:
        verdicts.append(f"The problems are too few to tell which is better on {', '.join(unsure)}.")
    yield "\n" + " ".join(verdicts)
    if found.disagreements:
        yield "\nThe solutions on which they disagree most:"
    for each in found.disagreements:
        yield from _disagreement(each)


def _disagreement(found: Disagreement) -> Iterator[str]:
    yield f"\n{_printable(found.problem.question, 300)}"
    a, b = ("no score, as it is too long" if each is None else f"{each:.2f}" for each in found.scores)
    yield f"  This solution is {'right' if found.is_right else 'wrong'}. A gives it {a}, and B {b}."
    for step, *scores in list(zip_longest(found.steps, *found.step_scores))[:MAX_STEPS_SHOWN]:
        yield f"  {' '.join('   -' if score is None else f'{score:.2f}' for score in scores)}  {_printable(step, 100)}"
    if (more := len(found.steps) - MAX_STEPS_SHOWN) > 0:
        yield f"  --json has {counted(more, 'more steps')}."


def _printable(text: str, width: int) -> str:
    """A log may hold escape codes, which a terminal would obey."""
    return shorten("".join(each if each.isprintable() else " " for each in own_text(text)), width, placeholder=" ...")


def _as_record(found: SideBySide) -> Record:
    return {
        "a": found.names[0],
        "b": found.names[1],
        "left_out": found.left_out,
        "metrics": {name: row.to_record() for name, row in found.differences.items()},
        "disagreements": [
            {
                "problem": own_text(each.problem.question),
                "steps": list(map(own_text, each.steps)),
                "correct": each.is_right,
                **{
                    name: {"score": each.scores[side], "scores": each.step_scores[side]}
                    for side, name in enumerate("ab")
                },
            }
            for each in found.disagreements
        ],
    }
