"""The decisions on a version."""

import json
import time
from dataclasses import asdict

from mlflow.entities.model_registry import ModelVersion

from prmflow.core.files import Record
from prmflow.evaluation.gate import Decision
from prmflow.registry.card import version_card
from prmflow.registry.connection import Registry
from prmflow.registry.history import now

DECISION_TAG = "prmflow.decision"
"""The latest. Each one is also kept under this name with its time appended."""
LONGEST_DESCRIPTION = 5000


def decisions_on(version: ModelVersion) -> list[Record]:
    """The oldest first."""
    names = sorted(name for name in version.tags if name.startswith(f"{DECISION_TAG}."))
    return [json.loads(version.tags[name]) for name in names or version.tags.keys() & {DECISION_TAG}]


def earlier_challenges(registry: Registry, challenger: ModelVersion, champion: ModelVersion | None) -> list[Record]:
    """The gate's last figures on each other version that has met this champion."""
    rival, figures = str(champion.version) if champion else None, list[Record]()
    for version in registry.versions():
        own = [each for each in decisions_on(version) if (each.get("by"), each.get("champion")) == ("gate", rival)]
        if own and str(version.version) != str(challenger.version):
            figures.append(own[-1]["figures"])
    return figures


def record_decision(registry: Registry, number: str, decision: Decision, **context: object) -> None:
    version, record = registry.version(number), json.dumps(asdict(decision) | {"time": now(), **context})
    for tag in (f"{DECISION_TAG}.{time.time_ns()}", DECISION_TAG):
        registry.tags.set(version, tag, record)
    write_card(registry, registry.version(number))


def write_card(registry: Registry, version: ModelVersion) -> None:
    """As the version's description, and whole as an artifact of its run."""
    decisions = "\n".join(f"- {each['time']}. {outcome(each)}" for each in reversed(decisions_on(version)))
    card = f"{version_card(registry, version)}\n## Decisions, the latest first\n\n{decisions}\n"
    registry.client.log_text(str(version.run_id), card, "model_card.md")
    registry.client.update_model_version(registry.name, version.version, card[:LONGEST_DESCRIPTION])


def outcome(decision: Record) -> str:
    if decision.get("by") == "rollback":
        return f"{'Restored' if decision['promoted'] else 'Rolled back'}: {decision['reason']}"
    return f"{'Promoted' if decision['promoted'] else 'Not promoted'}: {decision['reason']}"
