"""What a run prints at its end."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from prmflow.files import Record, read_json
from prmflow.workspace.layout import Workspace

if TYPE_CHECKING:
    from prmflow.evaluation.gate import Decision

TITLES = {
    "pass_at_1": "pass@1",
    "majority_vote": "majority vote",
    "best_of_n": "best of {samples}",
    "weighted_vote": "weighted vote",
    "filtered_vote": "filtered vote",
    "best_of_n_search": "best of N search",
    "hgs_search": "HGS",
    "pass_at_n": "pass@{samples} (ceiling)",
}
STEP_TITLES = {
    "error_accuracy": "first error found",
    "correct_accuracy": "solutions with none, cleared",
    "step_accuracy": "step accuracy",
    "majority_class_accuracy": "step accuracy of the majority class",
    "calibration_error": "calibration error",
}
CLASS_TITLES = {
    "accuracy": "accuracy over the three classes",
    "majority_class": "the same for the majority class",
    "sibling_ranking": "positive step over a negative sibling",
}
HEADER = f"{'In percent, with 95% intervals':<44}{'accuracy':>19}{'gain over majority':>24}{'tokens':>8}"
EXAMPLE_QUESTION = "Mia has 3 bags with 5 apples in each. She eats 2 apples. How many apples does she have left?"
EXAMPLE_TASK = "Write a function count_vowels(text) that counts the vowels in a string."


def print_summary(workspace: Workspace, name: str, version: str, is_new: bool, decision: "Decision") -> None:
    reranking, tuning = read_json(workspace.metrics("evaluate")), read_json(workspace.tuning)
    picker = tuning["picker"]
    tables = [(f"Reranking on {split}", figures) for split, figures in reranking.items()]
    searches = read_json(workspace.metrics("search"))
    tables += [(f"Search on {split}", figures) for split, figures in searches.items()]
    print(f"\n{HEADER}")
    for title, figures in tables:
        print("\n".join(table(title, figures)))
    for split, figures in read_json(workspace.metrics("steps")).items():
        print("\n".join(error_table(f"First errors in {split}", figures)))

    if tuning["problem_ids"]:
        print(f"\nValidation leaves out the problems that tuning used. It chose {_title(picker, reranking['test'])}.")
    else:
        print("\nValidation is too small to tune on, so the model has the default way of picking answers.")
    print("\n".join(verdict(split, reranking[split], picker) for split in ("validation", "test")))
    for split, figures in searches.items():
        for method, row in figures.items():
            if isinstance(row, dict) and "over_greedy" in row:
                result = _comparison(row, "over_greedy", "greedy decoding", figures)
                print(f"On {split}, {_title(method, figures)} {result}")
    unused = read_json(workspace.metrics("prepare"))["left_out"]["over_limit"]
    if unused and reranking["test"][picker]["gain_low"] <= 0:
        print(
            f"prepare.limit kept this run small, and left out {unused} problems. Raise it to train and measure on more."
        )
    print(
        f"Registered {name} version {version}."
        if is_new
        else f"No new model: these weights are {name} version {version}."
    )
    print(f"{'Promoted to champion' if decision.promoted else 'Not promoted'}: {decision.reason}")
    model = f"models:/{name}@{'champion' if decision.promoted else 'challenger'}"
    example = EXAMPLE_TASK if workspace.params().domain == "code" else EXAMPLE_QUESTION
    print(f"\nNext:\n  {own_command()} solve {shlex.quote(example)} --model {model}")


def table(title: str, figures: Record) -> list[str]:
    lines = [f"{title}: {figures['problems']} problems, {figures['samples']} samples"]
    for method, row in sorted(figures.items(), key=lambda entry: entry[0] == "pass_at_n"):
        if isinstance(row, dict):
            gain = "" if method == "majority_vote" else interval(row, "gain", "+")
            lines.append(
                f"  {_title(method, figures):<40}{interval(row, 'accuracy'):>21}{gain:>24}{row['tokens']:>8.0f}"
            )
    return lines


def error_table(title: str, figures: Record) -> list[str]:
    lines = [title + ": {solutions} solutions, {with_error} with an error, threshold {threshold:.3f}".format(**figures)]
    if "f1" in figures:
        lines.append(f"  {'F1':<40}{interval(figures, 'f1'):>21}")
    lines += [f"  {name:<40}{100 * figures[key]:>21.1f}" for key, name in STEP_TITLES.items() if key in figures]
    return lines + (_class_table(figures["classes"]) if "classes" in figures else [])


def verdict(split: str, figures: Record, picker: str) -> str:
    return f"On {split}, {_title(picker, figures)} {_comparison(figures[picker], 'gain', 'majority vote', figures)}"


def _class_table(classes: Record) -> list[str]:
    rows = {
        f"{name} steps ({row['steps']}) named so": interval(row, "accuracy")
        for name, row in classes.items()
        if isinstance(row, dict)
    }
    rows |= {title: interval(classes, key) for key, title in CLASS_TITLES.items() if key in classes}
    return [f"  {title:<40}{figure:>21}" for title, figure in rows.items()]


def _comparison(row: Record, gain: str, baseline: str, figures: Record) -> str:
    points = f"{interval(row, gain, '+')} points on {figures['problems']} problems"
    if row[f"{gain}_low"] > 0:
        return f"beats {baseline}: {points}."
    if row[f"{gain}_high"] < 0:
        return f"is worse than {baseline}: {points}."
    return f"shows no gain over {baseline}: {points} is within noise."


def own_command() -> str:
    """How to call this prmflow from the user's shell, where its environment may not be active."""
    script = Path(sys.executable).with_name("prmflow")
    if shutil.which("prmflow") == str(script):
        return "prmflow"
    return shlex.quote(str(script)) if script.exists() else f"{shlex.quote(sys.executable)} -m prmflow"


def interval(row: Record, name: str, sign: str = "") -> str:
    value, low, high = (format(100 * row[name + end], f"{sign}z.1f") for end in ("", "_low", "_high"))
    return f"{value} [{low}, {high}]"


def _title(method: str, figures: Record) -> str:
    return TITLES.get(method, method.replace("_", " ")).format(**figures)
