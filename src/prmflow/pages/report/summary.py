"""A run's results and what the registry decided on them, as lines of text."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from prmflow.config.params import Params
from prmflow.core.errors import without_credentials
from prmflow.core.files import read_json
from prmflow.core.problem import ON_BUILTIN
from prmflow.core.processes import own_command
from prmflow.core.progress import counted
from prmflow.core.tree import REVIEW
from prmflow.domains.domain import get_domain
from prmflow.domains.math.problems import MathDomain
from prmflow.evaluation import tables
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.comparison import LABEL_METRICS
from prmflow.evaluation.figures import AnswerFigures, StepFigures, read_corrections, read_slices
from prmflow.evaluation.gate import Decision
from prmflow.evaluation.intervals import is_too_few
from prmflow.evaluation.robustness import PERTURBATIONS, RobustnessFigures, read_robustness
from prmflow.model.scores import SCORING_FORMAT
from prmflow.registry.card import decisions_on, state_of
from prmflow.registry.connection import CHAMPION, Registry
from prmflow.registry.lineage import weights_hash
from prmflow.registry.registration import versions_of
from prmflow.workspace.folder import Workspace

REPORT, REPORTED_TAG = "report.html", "prmflow.reported"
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


def results(workspace: Workspace) -> list[str]:
    """The tables, and what they show."""
    reranking, searches = (AnswerFigures.read(workspace.metrics(name)) for name in ("evaluate", "search"))
    steps = StepFigures.read(workspace.metrics("steps"))
    on_answers = _on_answers(workspace, reranking, searches) if "validation" in reranking else []
    fooled = robustness_findings(read_robustness(workspace.metrics("robustness")))
    findings = [*tables.step_findings(steps), *fooled, *on_corrections(workspace)]
    if any(read_slices(workspace.metrics(name)) for name in ("evaluate", "steps")):
        findings.append("The report has these figures for each slice.")
    table = tables.results_table(reranking, searches, steps).text()
    return [table, "", *on_answers, *findings, *on_builtin_problems(workspace)]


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
    lines += tables.search_findings(searches)
    lines += tables.caution(validation.ranking)
    unused = read_json(workspace.metrics("prepare"))["left_out"]["over_limit"]
    if unused and reranking.get("test", validation).methods[selection].gain.low <= 0:
        remedy = "Raise it to train and measure on more."
        lines.append(f"prepare.limit kept this run small, and left out {counted(unused, 'problems')}. {remedy}")
    return lines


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


def on_corrections(workspace: Workspace) -> list[str]:
    """A line, if any step was reviewed."""
    figures, sentences = read_corrections(workspace.metrics("steps")), []
    if figures and figures.reviewed:
        reviewed = counted(figures.reviewed, "reviewed steps")
        sentences.append(f"the model agrees with {figures.agreed} of the {reviewed}.")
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


def decision_lines(name: str, version: str, is_new: bool, decision: Decision) -> list[str]:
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


@dataclass(frozen=True)
class Status:
    headline: str
    reason: str
    is_promoted: bool = False
    lead: str = ""
    """By how much, where the gate measured that."""
    time: str = ""

    @property
    def stamp(self) -> str:
        """Tells one status on a run from the next."""
        return f"{self.headline} {self.time}"


def read_status(registry: Registry, workspace: Workspace) -> Status:
    versions = versions_of(registry, weights_hash(workspace.model), Calibration.load(workspace.calibration).scoring)
    if not versions:
        remedy = "If another registry does, name it in MLFLOW_TRACKING_URI. `prmflow run` registers it in this one."
        return Status("Not in this registry", f"No version of {registry.name} holds this model. {remedy}")
    if not (decisions := decisions_on(versions[-1])):
        return Status("Not decided", "This model has not been through the gate. `prmflow run` puts it through.")
    number, last = str(versions[-1].version), decisions[-1]
    champion, reason = registry.aliases().get(CHAMPION), last["reason"][:1].upper() + last["reason"][1:]
    if champion != number:
        reason += f" The champion is version {champion}." if champion else " There is no champion."
    headline = f"{state_of(last)}: {registry.name} version {number}"
    return Status(headline, reason, last["promoted"], _lead(last), last.get("time", ""))


def _lead(decision: dict[str, dict[str, float]]) -> str:
    figures = decision["figures"]
    if (metric := next((name for name in figures if f"{name}_to_beat" in figures), None)) is None:
        return ""
    title, first_rival = metric.replace("_", " "), "chance"
    if metric in LABEL_METRICS:
        title, first_rival = LABEL_METRICS[metric].title, f"{LABEL_METRICS[metric].baseline} alone"
    rival = f"version {decision['champion']}" if decision.get("champion") else first_rival
    lead = figures[metric] - figures[f"{metric}_to_beat"]
    points = f"{100 * lead:+z.1f} points of {title} against {rival}"
    if figures["lead_low"] > 0:
        return f"{points}, and at least {100 * figures['lead_low']:+z.1f} allowing for noise"
    return f"Not shown to be better: {points}{', which is within noise' if lead > 0 else ''}"


def is_logged(registry: Registry, run_id: str, status: Status) -> bool:
    return bool(registry.client.get_run(run_id).data.tags.get(REPORTED_TAG) == status.stamp)


def log_report(registry: Registry, run_id: str, status: Status, page: str) -> None:
    registry.client.log_text(run_id, page, REPORT)
    registry.client.set_tag(run_id, REPORTED_TAG, status.stamp)


def report_link(registry: Registry, run_id: str) -> str:
    """To the run's own copy, which later runs leave alone."""
    run, server = registry.client.get_run(run_id).info, without_credentials(str(registry.client.tracking_uri))
    if server.startswith("http"):
        return f"{server.rstrip('/')}/#/experiments/{run.experiment_id}/runs/{run_id}/artifacts/{REPORT}"
    place = without_credentials(f"{run.artifact_uri}/{REPORT}")
    return Path(place).as_uri() if place.startswith("/") else place
