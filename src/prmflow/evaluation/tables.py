"""Figures as tables, and as sentences that say what they show. A table renders as text, Markdown or HTML."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from markupsafe import Markup

from prmflow.core.progress import counted
from prmflow.evaluation.figures import AnswerFigures, ClassAccuracy, Estimate, Figures, SliceFigures, StepFigures
from prmflow.evaluation.intervals import is_too_few
from prmflow.evaluation.robustness import PERTURBATIONS, RobustnessFigures
from prmflow.model.scores import longer_than_context

TITLES = {
    "pass_at_1": "pass@1",
    "best_of_n": "best of {samples}",
    "best_of_n_search": "best of N search",
    "hgs_search": "HGS",
    "pass_at_n": "pass@{samples} (ideal pick)",
}
STEP_FIGURES = {
    "f1": "F1",
    "baseline_f1": "F1 by position and words alone",
    "step_auc": "step AUC",
    "baseline_step_auc": "step AUC by position and words alone",
    "error_accuracy": "first error found",
    "correct_accuracy": "solutions with none, cleared",
    "step_accuracy": "step accuracy",
    "majority_class_accuracy": "step accuracy of the majority class",
    "calibration_error": "calibration error",
}
OUTCOME_ESTIMATES = {"outcome_auc": "outcome AUC", "baseline_outcome_auc": "outcome AUC by length and words alone"}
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
IN_PERCENT = "In percent, with 95% intervals"


class Table:
    def __init__(self, *columns: str) -> None:
        self._columns, self._rows, self._warnings = list(columns), list[list[str] | str](), set[int]()

    def heading(self, text: str) -> None:
        self._rows.append(text)

    def add(self, *cells: object, is_warning: bool = False) -> None:
        """A float is a share, and None is a figure that was not measured."""
        if is_warning:
            self._warnings.add(len(self._rows))
        self._rows.append([*map(_cell, cells), *[""] * (len(self._columns) - len(cells))])

    def text(self) -> str:
        rows = [row if isinstance(row, str) else [f"  {row[0]}", *row[1:]] for row in self._rows]
        cells = [self._columns, *(row for row in rows if not isinstance(row, str))]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        return "\n".join(
            row
            if isinstance(row, str)
            else "   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip()
            for row in (self._columns, *rows)
        )

    def markdown(self) -> str:
        rows = ([f"**{row.strip()}**"] if isinstance(row, str) else row for row in self._rows)
        return "\n".join(f"| {' | '.join(row)} |" for row in (self._columns, ["---"] * len(self._columns), *rows))

    def __html__(self) -> Markup:
        lines = [Markup("<tr><th>") + Markup("<th>").join(self._columns)]
        for place, row in enumerate(self._rows):
            if isinstance(row, str):
                lines.append(Markup('<tr><th colspan="{}">{}').format(len(self._columns), row))
            else:
                opening = '<tr class="warning"><td>' if place in self._warnings else "<tr><td>"
                lines.append(Markup(opening) + Markup("<td>").join(row))
        return Markup("<table>\n{}\n</table>").format(Markup("\n").join(lines))


def _cell(value: object) -> str:
    if isinstance(value, Estimate):
        return value.percent()
    return "" if value is None else f"{100 * value:.1f}" if isinstance(value, float) else str(value)


def signed(gain: Estimate | None) -> str:
    return gain.percent("+") if gain else ""


def results_table(
    reranking: Mapping[str, AnswerFigures] = {},
    searches: Mapping[str, AnswerFigures] = {},
    steps: Mapping[str, StepFigures] = {},
) -> Table:
    """Each is by the name of a held-out set."""
    table = Table(IN_PERCENT, *(["accuracy", "gain over majority", "tokens"] if reranking or searches else [""]))
    for kind, sets in (("Reranking", reranking), ("Search", searches)):
        for name, answers in sets.items():
            _add_answers(table, f"{kind} on {name}", answers)
    for name, own in steps.items():
        if own.step_solutions != 0:
            _add_first_errors(table, name, own)
        if own.outcome_problems:
            _add_outcomes(table, name, own)
        if own.past_context:
            table.heading(f"  {longer_than_context(own.past_context)}")
        if own.unread_steps:
            table.heading(f"  Step AUC leaves out {counted(own.unread_steps, 'labelled steps')} past it.")
    return table


def _add_answers(table: Table, title: str, figures: AnswerFigures) -> None:
    table.heading(f"{title}: {counted(figures.problems, 'problems')}, {counted(figures.samples, 'samples')}")
    for name, method in sorted(figures.methods.items(), key=lambda entry: entry[0] == "pass_at_n"):
        gain = "" if name == "majority_vote" else signed(method.gain)
        against = f", against {method.votes}" if method.votes and method.votes != figures.samples else ""
        table.add(method_title(name, figures.samples) + against, method.accuracy, gain, round(method.tokens))
    if figures.past_context:
        table.heading(f"  {longer_than_context(figures.past_context)}")


def _add_first_errors(table: Table, name: str, figures: StepFigures) -> None:
    solutions, threshold = counted(figures.step_solutions or figures.solutions, "solutions"), figures.threshold
    table.heading(f"First errors in {name}: {solutions}, {figures.with_error} with an error, threshold {threshold:.3f}")
    _add_measured(table, figures, STEP_FIGURES)
    if figures.classes:
        for rating, own in figures.classes:
            if isinstance(own, ClassAccuracy):
                table.add(f"{rating} steps ({own.steps}) named so", own.accuracy)
        _add_measured(table, figures.classes, CLASS_ESTIMATES)


def _add_outcomes(table: Table, name: str, figures: StepFigures) -> None:
    logs = counted((figures.passed or 0) + (figures.failed or 0), "logs")
    problems = counted(figures.outcome_problems or 0, "problems")
    table.heading(f"Outcomes in {name}: {logs} of {problems}, {figures.failed} failed")
    _add_measured(table, figures, OUTCOME_ESTIMATES)
    if not figures.outcome_auc:
        table.heading("  Outcome AUC needs logs that passed and logs that failed.")


def _add_measured(table: Table, figures: Figures, titles: Mapping[str, str]) -> None:
    for name, title in titles.items():
        if (value := getattr(figures, name)) is not None:
            table.add(title, value)


def slices_table(title: str, slices: Sequence[SliceFigures]) -> Table:
    shown = [name for name in SLICE_ESTIMATES if any(getattr(each, name) for each in slices)]
    table = Table(title, "Problems", "Solutions", *(SLICE_ESTIMATES[name] for name in shown))
    for column, own in groupby(slices, lambda each: each.column):
        table.heading(column)
        for each in own:
            cells = ((signed if name.endswith(("gain", "lead")) else _cell)(getattr(each, name)) for name in shown)
            table.add(each.value, each.problems, each.solutions, *cells)
    return table


def robustness_table(sets: Mapping[str, RobustnessFigures]) -> Table:
    table = Table(IN_PERCENT, "Outranks a right solution", "Rise", "Problems")
    for name, figures in sets.items():
        table.heading(f"On {name}: {counted(figures.problems, 'problems')}, scored by {figures.aggregation}")
        table.add("the wrong solution as it was", figures.unperturbed, "", figures.problems)
        for kind, row in figures.methods.items():
            problems = f"{row.problems}, too few to tell" if row.is_too_few else row.problems
            is_warning = row.rise.low > 0 and not row.is_too_few
            table.add(PERTURBATIONS[kind], row.fooled, signed(row.rise), problems, is_warning=is_warning)
    return table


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
    return f"On {split}, {subject} shows no measurable gain over {baseline}: {points} is within noise."


def search_findings(searches: Mapping[str, AnswerFigures]) -> list[str]:
    lines = []
    for split, figures in searches.items():
        for name, own in figures.searches.items():
            vote = f"the weighted vote of {own.votes}"
            gains = {vote: own.over_weighted_vote, "greedy decoding": own.over_greedy}
            lines += [finding(split, method_title(name), by, to, figures.problems) for to, by in gains.items() if by]
            if own.over_weighted_vote and round(own.tokens) > round(figures.methods["weighted_vote"].tokens):
                lines.append(f"The votes had fewer tokens than {method_title(name)}. Raise generate.samples for more.")
    return lines


def caution(ranking: Estimate | None) -> list[str]:
    """A line, if the model may rank no better than chance."""
    if ranking and ranking.low > 0.5:
        return []
    return ["This model is not shown to tell right solutions from wrong ones, so do not rely on its scores."]
