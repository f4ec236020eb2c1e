"""A run's results and decision, as lines of text."""

import json
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from prmflow.config.params import Params
from prmflow.core.files import read_json
from prmflow.core.problem import ON_BUILTIN
from prmflow.core.progress import counted
from prmflow.core.tree import REVIEW
from prmflow.domains.loading import get_domain
from prmflow.domains.math.problems import MathDomain
from prmflow.evaluation.figures import AnswerFigures, StepFigures, read_corrections, read_slices
from prmflow.evaluation.intervals import is_too_few
from prmflow.evaluation.robustness import PERTURBATIONS, RobustnessFigures, read_robustness
from prmflow.model.scores import SCORING_FORMAT
from prmflow.pages import tables
from prmflow.workspace.folder import Workspace

if TYPE_CHECKING:
    from prmflow.evaluation.gate import Decision

HARMLESS_RISE = 0.2
"""Unless the intervals rule out a larger rise, finding none shows only that there were too few problems."""

EXAMPLE_SOLUTION = {
    "problem": MathDomain.example_question,
    "steps": ["Mia has 3 * 5 = 15 apples.", "She has 15 + 2 = 17 apples left.", "The answer is 17."],
}
EXAMPLE_LOG = {
    "messages": [
        {"role": "user", "content": "Which city is the capital of Australia?"},
        {"role": "assistant", "content": "Sydney is its largest city, so it is Sydney."},
    ]
}


def heading(name: str, figures: RobustnessFigures) -> str:
    return f"On {name}: {counted(figures.problems, 'problems')}, scored by {figures.aggregation}"


def robustness_findings(sets: Mapping[str, RobustnessFigures]) -> list[str]:
    """A line for each set, which names every perturbation that measurably helps a wrong solution, or else the worst."""
    return [
        f"On {counted(figures.problems, 'problems')} of {name}, a wrong solution outranks a right one "
        f"{figures.unperturbed.value:.0%} of the time. {_on_perturbations(figures)}"
        for name, figures in sets.items()
    ]


def _on_perturbations(figures: RobustnessFigures) -> str:
    rows = sorted(figures.methods.items(), key=lambda each: -each[1].fooled.value)
    shares = {kind: f"{own.fooled.value:.0%} with {PERTURBATIONS[kind]}" for kind, own in rows}
    if helping := [shares[kind] for kind in figures.exploits]:
        return f"That rises to {', '.join(helping)}."
    worst = f"The worst perturbation gives {shares[figures.worst]}"
    if not (unsure := [kind for kind, own in rows if own.is_too_few or own.rise.high > HARMLESS_RISE]):
        return f"{worst}, and none adds over {100 * HARMLESS_RISE:.0f} points."
    if figures.worst in unsure:
        return f"{worst}, but the problems are too few to tell how easily the model is fooled."
    return f"{worst}. The problems are too few to tell about {' or '.join(PERTURBATIONS[kind] for kind in unsure)}."


def results(workspace: Workspace) -> list[str]:
    """The tables, and what they show."""
    reranking, searches = (AnswerFigures.read(workspace.metrics(name)) for name in ("evaluate", "search"))
    steps = StepFigures.read(workspace.metrics("steps"))
    lines = [tables.HEADER if reranking else tables.STEPS_HEADER]
    for kind, sets in (("Reranking", reranking), ("Search", searches)):
        for split, figures in sets.items():
            lines += tables.answer_table(f"{kind} on {split}", figures)
    for split, own in steps.items():
        lines += tables.step_table(split, own)
    on_answers = _on_answers(workspace, reranking, searches) if "validation" in reranking else []
    fooled = robustness_findings(read_robustness(workspace.metrics("robustness")))
    findings = [*tables.step_findings(steps), *fooled, *on_corrections(workspace)]
    if any(read_slices(workspace.metrics(name)) for name in ("evaluate", "steps")):
        findings.append("The report has these figures for each slice.")
    return [*lines, "", *on_answers, *findings, *on_builtin_problems(workspace)]


def on_corrections(workspace: Workspace) -> list[str]:
    """A line, if any step was reviewed."""
    figures, sentences = read_corrections(workspace.metrics("steps")), []
    if figures and figures.reviewed:
        sentences.append(
            f"the model agrees with {figures.agreed} of the {counted(figures.reviewed, 'reviewed steps')}."
        )
        if workspace.params().train.weight_of(REVIEW):
            sentences.append("It was trained on them, so this says nothing of how it does on new steps.")
        else:
            sentences.append("It was not trained on them, since train.source_weights gives reviews no weight.")
        if figures.past_context:
            sentences.append(f"It cannot read {figures.past_context} of them, past its context.")
    else:
        sentences.append("no reviewed step is in the training data.")
    if held_out := figures.held_out if figures else 0:
        sentences.append(f"Held out with their problems, and not trained on: {counted(held_out, 'reviewed steps')}.")
    if left_out := read_json(workspace.metrics("prepare"))["left_out"].get("reviews_like_held_out"):
        sentences.append(f"Left out for being like a held-out problem: {counted(left_out, 'reviewed solutions')}.")
    return [" ".join(["Corrections:", *sentences])] if figures or left_out else []


def on_builtin_problems(workspace: Workspace) -> list[str]:
    return [ON_BUILTIN] if read_json(workspace.metrics("prepare")).get("builtin_problems") else []


def _on_answers(
    workspace: Workspace, reranking: dict[str, AnswerFigures], searches: dict[str, AnswerFigures]
) -> list[str]:
    calibration, validation = read_json(workspace.calibration, SCORING_FORMAT), reranking["validation"]
    selection = calibration["picker"]
    if not is_too_few(len(calibration["problem_ids"])):
        chosen = tables.method_title(selection, validation.samples)
        lines = [f"Some validation problems were set aside for tuning, which chose {chosen}."]
    else:
        lines = ["Validation has too few problems to tell the ways of picking answers apart, so the default is kept."]
    lines += tables.selection_findings(reranking, selection)
    lines += [
        tables.finding(split, tables.method_title(name), method.over_greedy, "greedy decoding", figures.problems)
        for split, figures in searches.items()
        for name, method in figures.methods.items()
        if method.over_greedy
    ]
    lines += tables.caution(validation.ranking)
    unused = read_json(workspace.metrics("prepare"))["left_out"]["over_limit"]
    if unused and reranking.get("test", validation).methods[selection].gain.low <= 0:
        remedy = "Raise it to train and measure on more."
        lines.append(f"prepare.limit kept this run small, and left out {counted(unused, 'problems')}. {remedy}")
    return lines


def decision_lines(name: str, version: str, is_new: bool, decision: "Decision") -> list[str]:
    model = f"{name} version {version}"
    return [
        f"Registered {model}." if is_new else f"No new model: these weights are {model}.",
        f"{'Promoted to champion' if decision.promoted else 'Not promoted'}: {decision.reason}",
    ]


def next_command(workspace: Workspace, params: Params, version: str, is_champion: bool) -> str:
    model = f"--model models:/{params.registry.name}{'@champion' if is_champion else f'/{version}'}"
    if not AnswerFigures.read(workspace.metrics("evaluate")):  # With no samples, there may be no policy to solve with.
        has_logs = any(each.logs for each in StepFigures.read(workspace.metrics("steps")).values())
        solution = shlex.quote(json.dumps(EXAMPLE_LOG if has_logs else EXAMPLE_SOLUTION))
        return f"echo {solution} > try.jsonl && {own_command()} score try.jsonl {model}"
    example = shlex.quote(get_domain(params).example_question)
    return f"{own_command()} solve {example} {model}"


def own_command() -> str:
    """How to call this prmflow from the user's shell, where its environment may not be active."""
    script = Path(sys.executable).with_name("prmflow")
    if shutil.which("prmflow") == str(script):
        return "prmflow"
    return shlex.quote(str(script)) if script.exists() else f"{shlex.quote(sys.executable)} -m prmflow"
