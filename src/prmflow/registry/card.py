"""A version's model card, and the decisions on it."""

import json
import time
from dataclasses import asdict
from typing import TypeVar

from mlflow.entities.model_registry import ModelVersion

from prmflow.core.files import Record, read_json
from prmflow.core.problem import ON_BUILTIN
from prmflow.core.progress import counted
from prmflow.evaluation.figures import FIGURES_FORMAT, AnswerFigures, Figures, StepFigures, flatten
from prmflow.evaluation.gate import Decision
from prmflow.evaluation.robustness import RobustnessFigures
from prmflow.evaluation.tables import results_table, robustness_table, selection_findings, step_findings
from prmflow.model.scores import ScoringConfig
from prmflow.registry.connection import Registry
from prmflow.registry.history import now
from prmflow.registry.lineage import COMMIT_TAG, LOCK_BLOB_TAG, PARAMS_TAG, PARENT_TAG, SCORING_TAG, SELECTION_TAG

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
| Lineage | commit {commit}, prmflow {release}; `prmflow reproduce {version}` rebuilds it |{commit_row}

{decisions}## Results

{results}

{usage}"""

COMMIT_ROW = "\n| Its dvc.lock | The first commit in `git log --reverse --find-object={blob}` |"

USAGE = """\
## Use

```python
from prmflow import ProcessReward, RewardModel

model = RewardModel.load("FOLDER_OR_HUB_NAME")
print(model.score("YOUR PROBLEM", "YOUR SOLUTION"))
reward = ProcessReward(model)  # For `reward_funcs` in TRL.
```

It is no sequence classifier, so TRL cannot take its name as `reward_funcs`. Without prmflow, load it with
`AutoModelForTokenClassification`. If transformers lacks that class for its family, use `AutoModel` and `score.weight`.

Give a whole reply as one text. Only then is a reply that never reaches an answer scored down for it.
"""

DECISION_TAG = "prmflow.decision"
"""The latest. Each one is also kept under this name with its time appended."""
LONGEST_DESCRIPTION = 5000

Kind = TypeVar("Kind", bound=Figures)


def folder_card(title: str, scoring: ScoringConfig) -> str:
    """Only the registry knows how a model was made and measured."""
    reading = f"Its aggregation is {scoring.aggregation}, and its first-error threshold {scoring.threshold:.3f}."
    return f"# {title}\n\nA process reward model: it scores each step of a solution. {reading}\n\n{USAGE}"


def version_card(registry: Registry, version: ModelVersion, decisions: str = "") -> str:
    params, selection = dict(flatten(json.loads(version.tags[PARAMS_TAG]))), version.tags[SELECTION_TAG]
    with registry.record(version, "metrics") as folder:
        metrics = {file.stem: read_json(file, FIGURES_FORMAT) for file in folder.glob("*.json")}
    answers, steps = _by_split(metrics, "evaluate", AnswerFigures), _by_split(metrics, "steps", StepFigures)
    results = [*selection_findings(answers, selection), *step_findings(steps)]
    results.append(results_table(answers, steps=steps).markdown())
    if robustness := _by_split(metrics, "robustness", RobustnessFigures):
        results.append(robustness_table(robustness).markdown())
    has_sampled = any(counts["tokens"] for stage, counts in metrics.items() if stage.startswith("generate"))
    trained = metrics["train"]
    return CARD.format(
        name=registry.name,
        version=version.version,
        backbone=version.tags.get(PARENT_TAG) or f"{params['train.backbone']}@{params['train.revision']}",
        policy=f"{params['policy.model']}@{params['policy.revision']}" if has_sampled else "none",
        labels=" and ".join(f"{trained[unit]:.0f} {unit}" for unit in ("labels", "pairs") if unit in trained),
        problems=counted(round(trained["problems"]), "problems"),
        annotator=params["annotate.method"],
        loss=params["train.loss"],
        selection=selection,
        built_in=f"\n\n{ON_BUILTIN}" if metrics["prepare"].get("builtin_problems") else "",
        commit=version.tags[COMMIT_TAG][:12],
        commit_row=COMMIT_ROW.format(blob=version.tags[LOCK_BLOB_TAG]) if LOCK_BLOB_TAG in version.tags else "",
        release=version.tags["prmflow.release"],
        results="\n\n".join(results),
        usage=USAGE,
        decisions=decisions,
        **json.loads(version.tags[SCORING_TAG]),
    )


def _by_split(metrics: Record, stage: str, kind: type[Kind]) -> dict[str, Kind]:
    """Without the extra sets, whose names are the user's."""
    records = metrics.get(stage, {})
    return {split: kind.from_record(records[split]) for split in ("validation", "test") if records.get(split)}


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
    """Also writes the card anew: as the version's description, and whole as an artifact of its run."""
    version, record = registry.version(number), json.dumps(asdict(decision) | {"time": now(), **context})
    for tag in (f"{DECISION_TAG}.{time.time_ns()}", DECISION_TAG):
        registry.tags.set(version, tag, record)
    version = registry.version(number)
    decisions = "\n".join(f"- {each['time']}. {outcome(each)}" for each in reversed(decisions_on(version)))
    card = version_card(registry, version, f"## Decisions, the latest first\n\n{decisions}\n\n")
    registry.client.log_text(str(version.run_id), card, "model_card.md")
    registry.client.update_model_version(registry.name, version.version, card[:LONGEST_DESCRIPTION])


def state_of(decision: Record) -> str:
    if decision.get("awaits_approval"):
        return "Awaits approval"
    if decision.get("by") == "rollback":
        return "Restored" if decision["promoted"] else "Rolled back"
    return "Promoted" if decision["promoted"] else "Not promoted"


def outcome(decision: Record) -> str:
    """It leaves a wait for approval to the reason, which tells of that."""
    return f"{state_of(decision | {'awaits_approval': False})}: {decision['reason']}"
