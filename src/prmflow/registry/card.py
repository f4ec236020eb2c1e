"""The model card: of a registered version, and of an exported folder."""

import json

from mlflow.entities.model_registry import ModelVersion

from prmflow.core.files import Record, read_json
from prmflow.core.problem import ON_BUILTIN
from prmflow.core.progress import counted
from prmflow.evaluation.figures import FIGURES_FORMAT, AnswerFigures, StepFigures, flatten
from prmflow.evaluation.intervals import is_too_few
from prmflow.evaluation.robustness import PERTURBATIONS, RobustnessFigures
from prmflow.model.scores import ScoringConfig
from prmflow.registry.connection import Registry
from prmflow.registry.lineage import LOCK_BLOB_TAG
from prmflow.registry.registration import SCORING_TAG, SELECTION_TAG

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

Figures are in percent, with 95% intervals.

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

Score a reply as one text, and not as a list of steps, so that one which does not end with an answer loses its score.
"""


def folder_card(title: str, scoring: ScoringConfig) -> str:
    """Only the registry knows how a model was made and measured."""
    reading = f"Its aggregation is {scoring.aggregation}, and its first-error threshold {scoring.threshold:.3f}."
    return f"# {title}\n\nA process reward model: it scores each step of a solution. {reading}\n\n{USAGE}"


def version_card(registry: Registry, version: ModelVersion) -> str:
    params, selection = dict(flatten(json.loads(version.tags["prmflow.params"]))), version.tags[SELECTION_TAG]
    with registry.record(version, "metrics") as folder:
        metrics = {file.stem: read_json(file, FIGURES_FORMAT) for file in folder.glob("*.json")}
    tables = [_reranking_table(metrics, selection)]
    tables += [table(metrics) for table in (_steps_table, _outcomes_table, _robustness_table)]
    has_sampled = any(counts["tokens"] for stage, counts in metrics.items() if stage.startswith("generate"))
    trained = metrics["train"]
    return CARD.format(
        name=registry.name,
        version=version.version,
        backbone=version.tags.get("prmflow.parent") or f"{params['train.backbone']}@{params['train.revision']}",
        policy=f"{params['policy.model']}@{params['policy.revision']}" if has_sampled else "none",
        labels=" and ".join(f"{trained[unit]:.0f} {unit}" for unit in ("labels", "pairs") if unit in trained),
        problems=counted(round(trained["problems"]), "problems"),
        annotator=params["annotate.method"],
        loss=params["train.loss"],
        selection=selection,
        built_in=f"\n\n{ON_BUILTIN}" if metrics["prepare"].get("builtin_problems") else "",
        commit=version.tags["prmflow.commit"][:12],
        commit_row=COMMIT_ROW.format(blob=version.tags[LOCK_BLOB_TAG]) if LOCK_BLOB_TAG in version.tags else "",
        release=version.tags["prmflow.release"],
        results="\n\n".join(filter(None, tables)),
        usage=USAGE,
        **json.loads(version.tags[SCORING_TAG]),
    )


def _reranking_table(metrics: Record, selection: str) -> str:
    rows = []
    for split, record in _by_split(metrics, "evaluate").items():
        figures = AnswerFigures.from_record(record)
        majority, ours, ceiling = (figures.methods[name] for name in ("majority_vote", selection, "pass_at_n"))
        cells = f"{majority.accuracy.percent()} | {ours.accuracy.percent()} | {ours.gain.percent('+')}"
        rows.append(f"{split} | {_problems(figures.problems)} | {cells} | {ceiling.accuracy.percent()}")
    return _table(f"Split | Problems | Majority vote | {selection} | Gain | pass@N", rows)


def _steps_table(metrics: Record) -> str:
    rows = []
    for split, record in _by_split(metrics, "steps").items():
        figures = StepFigures.from_record(record)
        estimates = (figures.f1, figures.baseline_f1, figures.step_auc, figures.baseline_step_auc)
        cells = " | ".join(each.percent() if each else "" for each in estimates)
        if figures.steps:
            rows.append(f"{split} | {_problems(figures.step_problems or figures.problems)} | {cells}")
    return _table("Split | Problems | First-error F1 | By position and words | Step AUC | By position and words", rows)


def _outcomes_table(metrics: Record) -> str:
    rows = []
    for split, record in _by_split(metrics, "steps").items():
        figures = StepFigures.from_record(record)
        if (ours := figures.outcome_auc) and (theirs := figures.baseline_outcome_auc):
            rows.append(f"{split} | {_problems(figures.outcome_problems or 0)} | {ours.percent()} | {theirs.percent()}")
    return _table("Split | Problems | Outcome AUC | By length and words", rows)


def _robustness_table(metrics: Record) -> str:
    rows = []
    for split, record in _by_split(metrics, "robustness").items():
        figures = RobustnessFigures.from_record(record)
        rows.append(f"{split} | none | {_problems(figures.problems)} | {figures.unperturbed.percent()}")
        for name, title in PERTURBATIONS.items():
            if own := figures.methods.get(name):
                rows.append(f"{split} | {title} | {_problems(own.problems)} | {own.fooled.percent()}")
    return _table("Split | Perturbation | Problems | A wrong solution outranks a right one", rows)


def _problems(count: int) -> str:
    return f"{count}, too few to tell" if is_too_few(count) else str(count)


def _by_split(metrics: Record, stage: str) -> dict[str, Record]:
    return {split: record for split in ("validation", "test") if (record := metrics.get(stage, {}).get(split))}


def _table(header: str, rows: list[str]) -> str:
    rule = " | ".join("---" for _ in header.split("|"))
    return "\n".join(f"| {line} |" for line in (header, rule, *rows)) if rows else ""
