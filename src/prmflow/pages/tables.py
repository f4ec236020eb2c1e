"""Figures as tables of text, and as sentences that say what they show."""

from collections.abc import Mapping, Sequence
from typing import Any

from prmflow.core.progress import counted
from prmflow.evaluation.figures import AnswerFigures, ClassAccuracy, Estimate, Figures, SliceFigures, StepFigures
from prmflow.evaluation.intervals import is_too_few
from prmflow.model.scores import longer_than_context

TITLES = {
    "pass_at_1": "pass@1",
    "best_of_n": "best of {samples}",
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
OUTCOME_ESTIMATES = {"outcome_auc": "outcome AUC", "baseline_outcome_auc": "outcome AUC by length and words alone"}
STEP_SHARES = {
    "error_accuracy": "first error found",
    "correct_accuracy": "solutions with none, cleared",
    "step_accuracy": "step accuracy",
    "majority_class_accuracy": "step accuracy of the majority class",
    "calibration_error": "calibration error",
}
CLASS_ESTIMATES = {
    "accuracy": "accuracy over the three classes",
    "majority_class": "the same for the majority class",
    "sibling_ranking": "positive step over a negative sibling",
}
SLICE_ESTIMATES = {
    "majority_vote": "Majority vote",
    "accuracy": "Chosen way",
    "gain": "Its gain",
    "ranking": "Right over wrong",
    "f1": "F1",
    "f1_lead": "F1 lead",
    "step_auc": "Step AUC",
    "step_auc_lead": "Step AUC lead",
    "outcome_auc": "Outcome AUC",
    "outcome_auc_lead": "Outcome AUC lead",
}
STEPS_HEADER = "In percent, with 95% intervals"
HEADER = f"{STEPS_HEADER:<44}{'accuracy':>19}{'gain over majority':>24}{'tokens':>8}"


def answer_table(title: str, figures: AnswerFigures) -> list[str]:
    lines = [f"{title}: {counted(figures.problems, 'problems')}, {counted(figures.samples, 'samples')}"]
    for name, method in sorted(figures.methods.items(), key=lambda entry: entry[0] == "pass_at_n"):
        gain = "" if name == "majority_vote" else method.gain.percent("+")
        lines.append(f"{_line(method_title(name, figures.samples), method.accuracy)}{gain:>24}{method.tokens:>8.0f}")
    return lines + _past_context(figures.past_context)


def step_table(name: str, figures: StepFigures) -> list[str]:
    """The figures on the step labels of the set `name`, and those on its outcomes."""
    lines = []
    if figures.step_solutions != 0:
        lines += [f"{steps_heading(name, figures)}, threshold {figures.threshold:.3f}", *_step_lines(figures)]
    if figures.outcome_problems:
        rows = titled(figures, OUTCOME_ESTIMATES)
        lines += [outcomes_heading(name, figures), *map(_line, rows, rows.values())]
        if not rows:
            lines.append("  Outcome AUC needs logs that passed and logs that failed.")
    lines += _past_context(figures.past_context)
    if figures.unread_steps:
        lines.append(f"  Step AUC leaves out {counted(figures.unread_steps, 'labelled steps')} past it.")
    return lines


def steps_heading(name: str, figures: StepFigures) -> str:
    solutions = counted(figures.step_solutions or figures.solutions, "solutions")
    return f"First errors in {name}: {solutions}, {figures.with_error} with an error"


def outcomes_heading(name: str, figures: StepFigures) -> str:
    logs = counted((figures.passed or 0) + (figures.failed or 0), "logs")
    return (
        f"Outcomes in {name}: {logs} of {counted(figures.outcome_problems or 0, 'problems')}, {figures.failed} failed"
    )


def _step_lines(figures: StepFigures) -> list[str]:
    rows = titled(figures, STEP_ESTIMATES | STEP_SHARES)
    if figures.classes:
        for name, own in figures.classes:
            if isinstance(own, ClassAccuracy):
                rows[f"{name} steps ({own.steps}) named so"] = own.accuracy
        rows |= titled(figures.classes, CLASS_ESTIMATES)
    return list(map(_line, rows, rows.values()))


def titled(figures: Figures, titles: Mapping[str, str]) -> dict[str, Any]:
    """The fields in `titles` that were measured, each under its title."""
    return {title: value for name, title in titles.items() if (value := getattr(figures, name)) is not None}


def measured(slices: Sequence[SliceFigures]) -> list[str]:
    """The fields that some slice has."""
    return [name for name in SLICE_ESTIMATES if any(getattr(each, name) for each in slices)]


def method_title(method: str, samples: int | str = "N") -> str:
    return TITLES.get(method, method.replace("_", " ")).format(samples=samples)


def selection_findings(sets: Mapping[str, AnswerFigures], selection: str) -> list[str]:
    return [
        finding(name, method_title(selection, own.samples), own.methods[selection].gain, "majority vote", own.problems)
        for name, own in sets.items()
    ]


def step_findings(sets: Mapping[str, StepFigures]) -> list[str]:
    lines = []
    for name, own in sets.items():
        problems = own.step_problems or own.problems
        if own.f1_lead:
            lines.append(finding(name, "first-error F1", own.f1_lead, "position and words alone", problems))
        if own.logs and own.step_auc_lead:  # F1 sees nothing of a log past its first error.
            lines.append(finding(name, "step AUC", own.step_auc_lead, "position and words alone", problems))
        if own.outcome_auc_lead and own.outcome_problems:
            lead, problems = own.outcome_auc_lead, own.outcome_problems
            lines.append(finding(name, "outcome AUC", lead, "length and words alone", problems))
    return lines


def finding(split: str, subject: str, gain: Estimate, baseline: str, problems: int) -> str:
    points = f"{gain.percent('+')} points on {counted(problems, 'problems')}"
    if is_too_few(problems):
        return f"On {split}, {subject} against {baseline} is {points}, which is too few to tell."
    if gain.low > 0:
        return f"On {split}, {subject} beats {baseline}: {points}."
    if gain.high < 0:
        return f"On {split}, {subject} is worse than {baseline}: {points}."
    return f"On {split}, {subject} shows no gain over {baseline}: {points} is within noise."


def caution(ranking: Estimate | None) -> list[str]:
    """A line, if the model may rank no better than chance."""
    if ranking and ranking.low > 0.5:
        return []
    return ["This model is not shown to tell right solutions from wrong ones, so do not rely on its scores."]


def _line(title: str, figure: Estimate | float) -> str:
    text = figure.percent() if isinstance(figure, Estimate) else f"{100 * figure:.1f}"
    return f"  {title:<40}{text:>21}"


def _past_context(solutions: int | None) -> list[str]:
    return [f"  {longer_than_context(solutions)}"] if solutions else []
