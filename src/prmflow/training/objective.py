"""What a training objective is, and the losses. `train.loss` names one.

A loss takes logits [terms, steps in a term, classes] and targets [terms], and gives one loss a term.

Every stage reads the objective to check the parameters, so torch is imported only once a loss is computed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from prmflow.config.model_stages import TrainParams
from prmflow.config.plugins import OBJECTIVES, load_method
from prmflow.core.errors import InputError
from prmflow.core.problem import SOURCE
from prmflow.core.tree import REVIEW, Label, Node, Tree
from prmflow.model.scores import AGGREGATIONS

if TYPE_CHECKING:
    from torch import Tensor

Loss = Callable[["Tensor", "Tensor"], "Tensor"]


def binary(logits: "Tensor", targets: "Tensor") -> "Tensor":
    from torch.nn.functional import binary_cross_entropy_with_logits

    return binary_cross_entropy_with_logits(logits[:, 0, 0], targets, reduction="none")


def all_right(logits: "Tensor", groups: "Tensor", count: int) -> "Tensor":
    """For each of `count` groups of rows, the logit of the chance that all of them are right.

    `groups` has each row's group. A row that is alone in its group is returned as it is, whatever its logits mean.
    """
    import torch

    def summed(values: "Tensor") -> "Tensor":
        return values.new_zeros(count, *values.shape[1:]).index_add(0, groups, values)

    if len(groups) == count:
        return summed(logits)
    log_chance = summed(torch.nn.functional.logsigmoid(logits)).clamp(max=-1e-20)
    return torch.where(summed(torch.ones_like(logits)) == 1, summed(logits), log_chance - (-log_chance.expm1()).log())


def bradley_terry(logits: "Tensor", targets: "Tensor") -> "Tensor":
    """The target is the probability that the first of two steps is preferred."""
    return binary(logits[:, :1] - logits[:, 1:], targets)


def categorical(logits: "Tensor", targets: "Tensor") -> "Tensor":
    """The target is a class, or the next token."""
    from torch.nn.functional import cross_entropy

    return cross_entropy(logits[:, 0], targets.long(), reduction="none")


class Term(NamedTuple):
    """One term of the loss."""

    nodes: tuple[Node, ...]
    """One step, or a pair of siblings. For a chained objective, any number of steps of one solution."""
    target: float
    weight: float = 1.0


@dataclass(frozen=True)
class Objective:
    terms: Callable[[Tree, TrainParams], Iterable[Term]]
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


def label_value(label: Label, params: TrainParams) -> float:
    return float(params.neutral == "positive") if label.neutral else label.value


def label_weight(tree: Tree, label: Label, params: TrainParams) -> float:
    """By the data's `source` column if `train.source_weights` names its value, and else by what made the label."""
    column = str(tree.problem.extra.get(SOURCE))
    is_named = column in params.source_weights and REVIEW not in (column, label.source)
    return params.weight_of(column if is_named else label.source)


def get_objective(params: TrainParams) -> Objective:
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
