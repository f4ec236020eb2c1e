"""What a training objective is. `train.loss` names one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from prmflow.config.methods import OBJECTIVES
from prmflow.config.training import Train
from prmflow.core.errors import InputError
from prmflow.core.plugins import load_method
from prmflow.core.problem import SOURCE
from prmflow.core.tree import REVIEW, Label, Node, Tree
from prmflow.reward.scores import AGGREGATIONS
from prmflow.training.losses import Loss, binary


class Term(NamedTuple):
    """One term of the loss."""

    nodes: tuple[Node, ...]
    """One step, or a pair of siblings. For a chained objective, any number of steps of one solution."""
    target: float
    weight: float = 1.0


@dataclass(frozen=True)
class Objective:
    terms: Callable[[Tree, Train], Iterable[Term]]
    """Turns a tree's labels into targets."""
    loss: Loss = binary
    classes: int = 1
    """The size of the head: one logit, or three for negative, neutral and positive. Three need neutral labels."""
    steps_per_term: int = 1
    """2 for a loss on pairs, which needs siblings with different labels."""
    aggregation: str | None = None
    """What `evaluate.aggregation: auto` means for this objective. None chooses on validation."""
    predicts_success: bool = False
    """Scores are probabilities of success, so the error threshold follows the policy's accuracy."""
    on_whole_solutions: bool = False
    """Each term is a whole solution, and all of its tokens learn the target."""
    is_chained: bool = False
    """A term's target is the chance that all of its steps are right."""

    @property
    def unit(self) -> str:
        return "labels" if self.steps_per_term == 1 else "pairs"


def label_value(label: Label, params: Train) -> float:
    return float(params.neutral == "positive") if label.neutral else label.value


def label_weight(tree: Tree, label: Label, params: Train) -> float:
    """By the data's `source` column if `train.source_weights` names its value, and else by what made the label."""
    column = str(tree.problem.extra.get(SOURCE))
    is_named = column in params.source_weights and REVIEW not in (column, label.source)
    return params.weight_of(column if is_named else label.source)


def get_objective(params: Train) -> Objective:
    objective = load_method(params.loss, OBJECTIVES, "train.loss", params.workspace)
    if not isinstance(objective, Objective):
        raise InputError(
            f"train.loss is {params.loss}, which is not a prmflow.Objective. Name one, as in Objective(terms)."
        )
    allowed = {"classes": (1, 3), "steps_per_term": (1, 2), "aggregation": (None, *AGGREGATIONS)}
    for field, choices in allowed.items():
        if (value := getattr(objective, field)) not in choices:
            raise InputError(f"train.loss is {params.loss}, whose {field} is {value!r}. Give one of {choices}.")
    if objective.is_chained and (objective.classes, objective.steps_per_term) != (1, 1):
        raise InputError(f"train.loss is {params.loss}, which is chained. Leave its classes and steps_per_term at 1.")
    return objective
