"""The metrics on step labels and logs: comparing two models on one, and choosing one that has evidence."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from prmflow.config.params import RegistryParams
from prmflow.evaluation.held_out import HeldOut, ScoredSolution, labelled_solutions, measured_part, outcome_of
from prmflow.evaluation.intervals import Bootstrap
from prmflow.evaluation.step_metrics import (
    first_error_f1,
    outcome_auc,
    step_auc,
    unread_steps,
    with_outcomes,
    with_step_labels,
)
from prmflow.model.scores import ScoringConfig

Scores = tuple[Sequence[ScoredSolution], ScoringConfig]
"""A model's scores, and how they are read."""


class LabelMetric(NamedTuple):
    title: str
    evidence: str
    baseline: str
    """All that the baseline knows."""


LABEL_METRICS = {
    "f1": LabelMetric("first-error F1", "step labels", "position and words"),
    "step_auc": LabelMetric("step AUC", "step labels", "position and words"),
    "outcome_auc": LabelMetric("outcome AUC", "outcomes", "length and words"),
}


def evidence_for(metric: str, solutions: Sequence[ScoredSolution]) -> list[ScoredSolution]:
    return with_outcomes(solutions) if metric == "outcome_auc" else with_step_labels(solutions)


def paired(metric: str, ours: Scores, theirs: Scores) -> tuple[Bootstrap, Bootstrap] | None:
    """Both models' metric on the same solutions. Step AUC takes the steps that both have read."""
    if metric == "step_auc":
        unread = unread_steps([*ours[0], *theirs[0]])
        own, other = step_auc(*ours, unread), step_auc(*theirs, unread)
    else:
        measure = outcome_auc if metric == "outcome_auc" else first_error_f1
        own, other = measure(*ours), measure(*theirs)
    return (own, other) if own and other else None


def choose_metric(held_out: HeldOut, params: RegistryParams) -> tuple[str, str]:
    """The chosen metric, unless it lacks evidence that another has. Also a sentence that says so, or else nothing."""
    chosen = params.metric
    if chosen not in LABEL_METRICS and held_out.samples:
        return chosen, ""
    families = _families(held_out)
    candidates = [chosen if chosen in LABEL_METRICS else "f1", "step_auc" if chosen == "outcome_auc" else "outcome_auc"]
    # Where neither has enough, the refusal is about the one that comes closer.
    metric = max(candidates, key=lambda name: min(families[name], params.min_problems))
    if chosen == "outcome_auc" and held_out.samples and families[metric] < params.min_problems:
        metric = "ranking"
    if metric == chosen:
        return chosen, ""
    lack = f"too few {LABEL_METRICS[chosen].evidence} of both kinds" if chosen in LABEL_METRICS else "no samples"
    title = LABEL_METRICS[metric].title if metric in LABEL_METRICS else metric
    return metric, f"Validation has {lack} for registry.metric ({chosen}), so the gate used {title}."


def _families(held_out: HeldOut) -> dict[str, int]:
    """How many families each metric would rest on, or 0 where all of its evidence is of one kind."""
    families, kinds = defaultdict[str, set[str]](set), defaultdict[str, set[bool]](set)
    for each in labelled_solutions(held_out.labelled):
        verdicts = zip(each.labels, each.verdicts(), measured_part(each)[1], strict=False)
        found = {"step_auc": {is_right for label, is_right, _ in verdicts if label}}
        found["f1"] = {each.first_error() < 0} if each.labels else set()
        found["outcome_auc"] = set() if (outcome := outcome_of(each)) is None else {outcome}
        for metric, own in found.items():
            if own:
                families[metric].add(each.problem.family)
                kinds[metric] |= own
    return {metric: len(families[metric]) if len(kinds[metric]) == 2 else 0 for metric in LABEL_METRICS}
