"""A run's results and decision, as lines of text."""

import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from prmflow.config.params import Params
from prmflow.core.files import Record, read_json
from prmflow.core.problem import ON_BUILTIN
from prmflow.core.progress import counted
from prmflow.domains.loading import get_domain
from prmflow.domains.math.domain import MathDomain
from prmflow.pipeline.workspace import Workspace
from prmflow.reward.protocol import longer_than_context
from prmflow.reward.scores import SCORING_FORMAT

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
STEP_ESTIMATES = {
    "f1": "F1",
    "baseline_f1": "F1 by position and words alone",
    "step_auc": "step AUC",
    "baseline_step_auc": "step AUC by position and words alone",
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
STEPS_HEADER = "In percent, with 95% intervals"
HEADER = f"{STEPS_HEADER:<44}{'accuracy':>19}{'gain over majority':>24}{'tokens':>8}"
EXAMPLE_SOLUTION = {
    "problem": MathDomain.example_question,
    "steps": ["Mia has 3 * 5 = 15 apples.", "She has 15 + 2 = 17 apples left.", "The answer is 17."],
}


def results(workspace: Workspace) -> list[str]:
    """The tables, and what they show."""
    reranking, searches, steps = (read_json(workspace.metrics(name)) for name in ("evaluate", "search", "steps"))
    lines = [HEADER if reranking else STEPS_HEADER]
    for kind, splits in (("Reranking", reranking), ("Search", searches)):
        for split, figures in splits.items():
            lines += table(f"{kind} on {split}", figures)
    for split, figures in steps.items():
        lines += error_table(f"First errors in {split}", figures)
    lines += _on_picking(workspace, reranking, searches) if "validation" in reranking else [""]
    lines += [step_verdict(split, figures) for split, figures in steps.items() if "f1_lead" in figures]
    return lines + on_builtin_problems(workspace)


def on_builtin_problems(workspace: Workspace) -> list[str]:
    return [ON_BUILTIN] if read_json(workspace.metrics("prepare")).get("builtin_problems") else []


def _on_picking(workspace: Workspace, reranking: Record, searches: Record) -> list[str]:
    tuning = read_json(workspace.calibration, SCORING_FORMAT)
    picker, lines = tuning["picker"], []
    if tuning["problem_ids"]:
        chosen = method_title(picker, reranking["validation"])
        lines += ["", f"Validation leaves out the problems that tuning used. It chose {chosen}."]
    else:
        lines += ["", "Validation is too small to tune on, so the model has the default way of picking answers."]
    lines += [verdict(split, figures, picker) for split, figures in reranking.items()]
    lines += [
        f"On {split}, {method_title(method, figures)} {_comparison(row, 'over_greedy', 'greedy decoding', figures)}"
        for split, figures in searches.items()
        for method, row in figures.items()
        if isinstance(row, dict) and "over_greedy" in row
    ]
    lines += caution(reranking["validation"])
    unused = read_json(workspace.metrics("prepare"))["left_out"]["over_limit"]
    if unused and reranking["test" if "test" in reranking else "validation"][picker]["gain_low"] <= 0:
        remedy = "Raise it to train and measure on more."
        lines.append(f"prepare.limit kept this run small, and left out {counted(unused, 'problems')}. {remedy}")
    return lines


def ruling(name: str, version: str, is_new: bool, decision: "Decision") -> list[str]:
    return [
        f"Registered {name} version {version}."
        if is_new
        else f"No new model: these weights are {name} version {version}.",
        f"{'Promoted to champion' if decision.promoted else 'Not promoted'}: {decision.reason}",
    ]


def next_command(workspace: Workspace, params: Params, is_champion: bool) -> str:
    model = f"--model models:/{params.registry.name}@{'champion' if is_champion else 'challenger'}"
    if not read_json(workspace.metrics("evaluate")):  # Nothing was sampled, so there may be no policy to solve with.
        return (
            f"echo {shlex.quote(json.dumps(EXAMPLE_SOLUTION))} > try.jsonl && {own_command()} score try.jsonl {model}"
        )
    example = shlex.quote(get_domain(params).example_question)
    return f"{own_command()} solve {example} {model}"


def table(title: str, figures: Record) -> list[str]:
    lines = [f"{title}: {counted(figures['problems'], 'problems')}, {counted(figures['samples'], 'samples')}"]
    for method, row in sorted(figures.items(), key=lambda entry: entry[0] == "pass_at_n"):
        if isinstance(row, dict):
            gain = "" if method == "majority_vote" else interval(row, "gain", "+")
            lines.append(
                f"  {method_title(method, figures):<40}{interval(row, 'accuracy'):>21}{gain:>24}{row['tokens']:>8.0f}"
            )
    return lines + _past_context(figures)


def error_table(title: str, figures: Record) -> list[str]:
    solutions = counted(figures["solutions"], "solutions")
    lines = [f"{title}: {solutions}, {figures['with_error']} with an error, threshold {figures['threshold']:.3f}"]
    lines += [f"  {name:<40}{interval(figures, key):>21}" for key, name in STEP_ESTIMATES.items() if key in figures]
    lines += [f"  {name:<40}{100 * figures[key]:>21.1f}" for key, name in STEP_TITLES.items() if key in figures]
    return lines + (_class_table(figures["classes"]) if "classes" in figures else []) + _past_context(figures)


def _past_context(figures: Record) -> list[str]:
    return [f"  {longer_than_context(figures['past_context'])}"] if "past_context" in figures else []


def verdict(split: str, figures: Record, picker: str) -> str:
    return (
        f"On {split}, {method_title(picker, figures)} {_comparison(figures[picker], 'gain', 'majority vote', figures)}"
    )


def step_verdict(split: str, figures: Record) -> str:
    return f"On {split}, first-error F1 {_comparison(figures, 'f1_lead', 'position and words alone', figures)}"


def caution(figures: Record) -> list[str]:
    """A line, if the model may rank no better than chance."""
    if figures.get("ranking_low", 0) > 0.5:
        return []
    return ["This model is not shown to tell right solutions from wrong ones, so do not rely on its scores."]


def _class_table(classes: Record) -> list[str]:
    rows = {
        f"{name} steps ({row['steps']}) named so": interval(row, "accuracy")
        for name, row in classes.items()
        if isinstance(row, dict)
    }
    rows |= {title: interval(classes, key) for key, title in CLASS_TITLES.items() if key in classes}
    return [f"  {title:<40}{figure:>21}" for title, figure in rows.items()]


def _comparison(row: Record, gain: str, baseline: str, figures: Record) -> str:
    points = f"{interval(row, gain, '+')} points on {counted(figures['problems'], 'problems')}"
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


def method_title(method: str, figures: Record) -> str:
    return TITLES.get(method, method.replace("_", " ")).format(**figures)


def search_rows(figures: Record) -> dict[str, Record]:
    """A set's searches, without the baselines that stand beside them."""
    return {name: row for name, row in figures.items() if isinstance(row, dict) and "over_sampling" in row}
