"""The decisions on a version, and the model card that tells them."""

import json
import re
import time
from dataclasses import asdict

from mlflow.entities.model_registry import ModelVersion

from prmflow.core.files import Record
from prmflow.core.problem import ON_BUILTIN
from prmflow.core.progress import counted
from prmflow.evaluation.figures import AnswerFigures, StepFigures, unflatten
from prmflow.evaluation.gate import Decision
from prmflow.registry.connection import Registry
from prmflow.registry.history import now
from prmflow.registry.registration import SCORING_TAG, SELECTION_TAG

DECISION_TAG = "prmflow.decision"
"""The latest. Each one is also kept under this name with its time appended."""
LONGEST_DESCRIPTION = 5000

CARD = """\
# {name} version {version}

A process reward model: it scores each step of a solution. Its step labels are model-labelled, apart from any that were
imported or reviewed. It was measured on held-out solutions to these problems, and may do worse on others.{built_in}

| | |
|---|---|
| Backbone | {backbone} |
| Policy | {policy} |
| Labels | {labels} on {problems}; annotator {annotator}, loss {loss} |
| Reading | aggregation {aggregation}, first-error threshold {threshold:.3f}, answers picked by {selection} |
| Lineage | commit {commit}, prmflow {release}; `prmflow reproduce {version}` rebuilds it |

{results}

## Decisions, the latest first

{decisions}
"""


def decisions_on(version: ModelVersion) -> list[Record]:
    """The oldest first."""
    names = sorted(name for name in version.tags if name.startswith(f"{DECISION_TAG}."))
    return [json.loads(version.tags[name]) for name in names or version.tags.keys() & {DECISION_TAG}]


def record_decision(registry: Registry, number: str, decision: Decision, **context: object) -> None:
    client, record = registry.client, json.dumps(asdict(decision) | {"time": now(), **context})
    for tag in (f"{DECISION_TAG}.{time.time_ns()}", DECISION_TAG):
        client.set_model_version_tag(registry.name, number, tag, record)
    write_card(registry, registry.version(number))


def write_card(registry: Registry, version: ModelVersion) -> None:
    """As the version's description, and whole as an artifact of its run."""
    run = registry.client.get_run(str(version.run_id)).data
    params, selection = run.params, version.tags[SELECTION_TAG]
    tables = filter(
        None, (_reranking_table(run.metrics, selection), _steps_table(run.metrics), _outcomes_table(run.metrics))
    )
    has_sampled = any(value for name, value in run.metrics.items() if re.fullmatch(r"generate-\w+\.tokens", name))
    trained = unflatten(run.metrics, "train.")
    card = CARD.format(
        name=registry.name,
        version=version.version,
        backbone=version.tags.get("prmflow.parent") or f"{params['train.backbone']}@{params['train.revision']}",
        policy=f"{params['policy.model']}@{params['policy.revision']}" if has_sampled else "none",
        labels=" and ".join(f"{trained[unit]:.0f} {unit}" for unit in ("labels", "pairs") if unit in trained),
        problems=counted(round(trained["problems"]), "problems"),
        annotator=params["annotate.method"],
        loss=params["train.loss"],
        selection=selection,
        built_in=f"\n\n{ON_BUILTIN}" if run.metrics.get("prepare.builtin_problems") else "",
        commit=version.tags["prmflow.commit"][:12],
        release=version.tags["prmflow.release"],
        results="\n\n".join(tables),
        decisions="\n".join(f"- {each['time']}. {outcome(each)}" for each in reversed(decisions_on(version))),
        **json.loads(version.tags[SCORING_TAG]),
    )
    registry.client.log_text(str(version.run_id), card, "model_card.md")
    registry.client.update_model_version(registry.name, version.version, card[:LONGEST_DESCRIPTION])


def _reranking_table(metrics: dict[str, float], selection: str) -> str:
    rows = []
    for split, record in _by_split(metrics, "evaluate").items():
        figures = AnswerFigures.from_record(record)
        majority, ours, ceiling = (figures.methods[name] for name in ("majority_vote", selection, "pass_at_n"))
        cells = f"{majority.accuracy.value:.1%} | {ours.accuracy.value:.1%} | {ours.gain.percent('+')}"
        rows.append(f"{split} | {figures.problems} | {cells} | {ceiling.accuracy.value:.1%}")
    return _table(f"Split | Problems | Majority vote | {selection} | Gain, with its 95% interval | pass@N", rows)


def _steps_table(metrics: dict[str, float]) -> str:
    rows = []
    for split, record in _by_split(metrics, "steps").items():
        figures = StepFigures.from_record(record)
        estimates = (figures.f1, figures.baseline_f1, figures.step_auc, figures.baseline_step_auc)
        cells = " | ".join(f"{each.value:.1%}" if each else "" for each in estimates)
        if figures.steps:
            rows.append(f"{split} | {figures.step_problems or figures.problems} | {cells}")
    return _table("Split | Problems | First-error F1 | By position and words | Step AUC | By position and words", rows)


def _outcomes_table(metrics: dict[str, float]) -> str:
    rows = []
    for split, record in _by_split(metrics, "steps").items():
        figures = StepFigures.from_record(record)
        if (ours := figures.outcome_auc) and (theirs := figures.baseline_outcome_auc):
            rows.append(f"{split} | {figures.outcome_problems} | {ours.value:.1%} | {theirs.value:.1%}")
    return _table("Split | Problems | Outcome AUC | By length and words", rows)


def _by_split(metrics: dict[str, float], stage: str) -> dict[str, Record]:
    return {split: record for split in ("validation", "test") if (record := unflatten(metrics, f"{stage}.{split}."))}


def _table(header: str, rows: list[str]) -> str:
    rule = " | ".join("---" for _ in header.split("|"))
    return "\n".join(f"| {line} |" for line in (header, rule, *rows)) if rows else ""


def outcome(decision: Record) -> str:
    if decision.get("by") == "rollback":
        return f"{'Restored' if decision['promoted'] else 'Rolled back'}: {decision['reason']}"
    return f"{'Promoted' if decision['promoted'] else 'Not promoted'}: {decision['reason']}"
