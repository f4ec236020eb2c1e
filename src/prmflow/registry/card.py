"""The model card that goes with an exported checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import ModelCardData

from prmflow.core.files import Record
from prmflow.evaluation.figures import AnswerFigures, StepFigures
from prmflow.evaluation.perturbations import PERTURBATIONS
from prmflow.evaluation.robustness import read_robustness
from prmflow.reward.scores import ScoringConfig

USAGE = """## Use

```python
from prmflow import ProcessReward, RewardModel

model = RewardModel.load("FOLDER_OR_HUB_NAME")
scored = model.score("What is 2 + 3 * 4?", "3 * 4 = 12.\\n\\n2 + 12 = 15.")
print(scored.steps, scored.scores, scored.first_error)

reward = ProcessReward(model)  # For `reward_funcs` in TRL.
```

**Do not load it as a sequence classifier.** TRL does so when `reward_funcs` is this model's name. That runs with no
error, but reads the head at a token that it was not trained on, so the rewards are noise. Pass `ProcessReward` instead.
"""


@dataclass(frozen=True)
class Provenance:
    """What is known of a checkpoint. A bare folder has only a title."""

    title: str
    params: Record | None = None
    metrics: Path | None = None
    selection: str = "weighted_vote"


def model_card(scoring: ScoringConfig, origin: Provenance) -> str:
    backbone = origin.params["train"]["backbone"] if origin.params else ""
    # A folder's path means nothing on the Hub, and may name a user.
    is_on_hub = backbone.count("/") == 1 and not backbone.startswith((".", "/")) and not Path(backbone).exists()
    header = ModelCardData(
        library_name="transformers",
        pipeline_tag="token-classification",
        base_model=backbone if is_on_hub else None,
        tags=["process-reward-model", "prmflow"],
    )
    parts = [
        f"---\n{header.to_yaml()}\n---\n",
        f"# {origin.title}\n",
        "A process reward model, trained with prmflow. It gives the probability that each step is right.\n",
        USAGE,
        "## How scores are read\n",
        f"- A response is cut into steps by the rule `{scoring.splitter.steps}`.",
        f"- A solution's score is the `{scoring.aggregation}` of its steps' scores.",
        f"- A step that scores under {scoring.threshold:.3g} counts as an error.\n",
        "These settings are in `prmflow.json`.\n",
    ]
    if origin.metrics and (rows := list(_results(origin.metrics, origin.selection))):
        parts += [
            "## Results\n",
            "In percent, with 95% intervals, on data that was held out from its own training set. They say nothing "
            "of other kinds of problems.\n",
            "| Set | Problems | Measure | This model | Beside |\n|---|---|---|---|---|",
            *(f"| {' | '.join(str(cell).replace('|', '/') for cell in row)} |" for row in rows),
        ]
    return "\n".join(parts).rstrip() + "\n"


def _results(metrics: Path, selection: str) -> Iterator[tuple[object, ...]]:
    for name, answers in AnswerFigures.read(metrics / "evaluate.json").items():
        own, majority = (answers.methods[each].accuracy.percent() for each in (selection, "majority_vote"))
        measure = f"Accuracy of `{selection}` on {answers.samples} samples"
        yield name, answers.problems, measure, own, f"{majority} for majority vote"
        if answers.ranking:
            yield (
                name,
                answers.ranking_problems,
                "A right solution outranks a wrong one",
                answers.ranking.percent(),
                "50",
            )
    for name, steps in StepFigures.read(metrics / "steps.json").items():
        for metric, measure in (("f1", "First-error F1"), ("step_auc", "Step AUC"), ("outcome_auc", "Outcome AUC")):
            if (found := getattr(steps, metric)) and (baseline := getattr(steps, f"baseline_{metric}")):
                yield name, steps.problems, measure, found.percent(), f"{baseline.percent()} for a baseline on words"
    for name, robustness in read_robustness(metrics / "robustness.json").items():
        for kind, row in robustness.methods.items():
            beside = f"a rise of {row.rise.percent('+')} over the wrong solution as it was"
            yield name, row.problems, f"Fooled by {PERTURBATIONS[kind]}", row.fooled.percent(), beside
