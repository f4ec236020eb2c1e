"""The decisions on a version, and the model card that tells them."""

import json
import time
from dataclasses import asdict

from mlflow.entities.model_registry import ModelVersion

from prmflow.evaluation.gate import Decision
from prmflow.files import Record
from prmflow.registry.connection import Registry
from prmflow.registry.history import now
from prmflow.registry.registration import CARD_TAG, PICKER_TAG

DECISION_TAG = "prmflow.decision"
"""The latest. Each one is also kept under this name with its time appended."""
LONGEST_DESCRIPTION = 5000

CARD = """\
# {name} version {version}

A process reward model: it scores each step of a solution. Its step labels are model-labelled, apart from any that were
imported. It was measured on this policy's solutions to these problems, and may do worse on others.

| | |
|---|---|
| Backbone | {backbone} |
| Policy | {policy} |
| Labels | {labels} on {problems} problems; annotator {annotator}, loss {loss} |
| Reading | aggregation {aggregation}, first-error threshold {threshold:.3f}, answers picked by {picker} |
| Lineage | commit {commit}, prmflow {release}; `prmflow reproduce {version}` rebuilds it |

| Split | Problems | Majority vote | {picker} | Gain, with its 95% interval | pass@N |
|---|---|---|---|---|---|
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
    params, picker = run.params, version.tags[PICKER_TAG]

    def result(split: str) -> str:
        figures = {name.removeprefix(f"evaluate.{split}."): value for name, value in run.metrics.items()}
        gain, low, high = (100 * figures[f"{picker}.gain{end}"] for end in ("", "_low", "_high"))
        majority, ours, ceiling = (figures[f"{name}.accuracy"] for name in ("majority_vote", picker, "pass_at_n"))
        cells = f"{majority:.1%} | {ours:.1%} | {gain:+.1f} [{low:+.1f}, {high:+.1f}] | {ceiling:.1%}"
        return f"| {split} | {figures['problems']:.0f} | {cells} |"

    card = CARD.format(
        name=registry.name,
        version=version.version,
        backbone=f"{params['train.backbone']}@{params['train.revision']}",
        policy=f"{params['policy.model']}@{params['policy.revision']}",
        labels=" and ".join(
            f"{run.metrics[f'train.{unit}']:.0f} {unit}"
            for unit in ("labels", "pairs")
            if f"train.{unit}" in run.metrics
        ),
        problems=round(run.metrics["train.problems"]),
        annotator=params["annotate.method"],
        loss=params["train.loss"],
        picker=picker,
        commit=version.tags["prmflow.commit"][:12],
        release=version.tags["prmflow.release"],
        results="\n".join(
            result(each) for each in ("validation", "test") if f"evaluate.{each}.problems" in run.metrics
        ),
        decisions="\n".join(f"- {each['time']}. {outcome(each)}" for each in reversed(decisions_on(version))),
        **json.loads(version.tags[CARD_TAG]),
    )
    registry.client.log_text(str(version.run_id), card, "model_card.md")
    registry.client.update_model_version(registry.name, version.version, card[:LONGEST_DESCRIPTION])


def outcome(decision: Record) -> str:
    if decision.get("by") == "rollback":
        return f"{'Restored' if decision['promoted'] else 'Rolled back'}: {decision['reason']}"
    return f"{'Promoted' if decision['promoted'] else 'Not promoted'}: {decision['reason']}"
