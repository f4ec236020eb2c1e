"""Training objectives: what each makes of a tree's labels, and its loss. `train.loss` names one.

Every stage reads the objective to check the parameters, so torch is imported only once a loss is computed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

from prmflow.config.model_stages import TrainParams
from prmflow.config.plugins import OBJECTIVES, load_method
from prmflow.core.errors import InputError
from prmflow.core.problem import SOURCE
from prmflow.core.tree import ADAPTIVE, OUTCOME, REVIEW, ROOT, TEACHER_OUTCOME, Label, Node, Tree
from prmflow.model.scores import AGGREGATIONS

if TYPE_CHECKING:
    from torch import Tensor

Loss = Callable[["Tensor", "Tensor"], "Tensor"]
"""Takes logits [terms, steps in a term, classes] and targets [terms], and gives one loss a term."""

NEGATIVE, NEUTRAL, POSITIVE = range(3)

Paths = dict[Node, float]
"""Solutions, or beginnings of them, each with its weight."""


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


def _term(tree: Tree, label: Label, target: float, params: TrainParams, weight: float = 1.0) -> Term:
    return Term((label.node,), target, weight * label_weight(tree, label, params))


def _soft(tree: Tree, params: TrainParams) -> list[Term]:
    return [_term(tree, label, label_value(label, params), params) for label in tree.labels]


def _hard(tree: Tree, params: TrainParams) -> list[Term]:
    return [_term(tree, label, float(label_value(label, params) > 0), params) for label in tree.labels]


def _visit_weighted(tree: Tree, params: TrainParams) -> list[Term]:
    return [_term(tree, label, label_value(label, params), params, max(label.visits, 1)) for label in tree.labels]


def _three_class(tree: Tree, params: TrainParams) -> Iterator[Term]:
    for label in tree.labels:
        yield _term(tree, label, NEUTRAL if label.neutral else POSITIVE if label.value > 0 else NEGATIVE, params)


def _pairs(tree: Tree, params: TrainParams) -> Iterator[Term]:
    for siblings in tree.siblings():
        for better, worse in combinations(sorted(siblings, key=lambda label: -label_value(label, params)), 2):
            p, q = label_value(better, params), label_value(worse, params)
            # Rounded, or 0.8 - 0.1 would pass a gap of 0.7.
            if round(p - q, 9) > params.pair_gap and better.node != worse.node:
                # OmegaPRM's rule is for two steps that can both succeed. One that never does loses outright.
                is_soft = params.pair_target == "soft" and q > 0
                weight = (label_weight(tree, better, params) + label_weight(tree, worse, params)) / 2
                yield Term((better.node, worse.node), (1 + p - q) / 2 if is_soft else 1.0, weight)


def _outcomes(tree: Tree, params: TrainParams) -> list[Term]:
    labels = {label.node: label for label in tree.labels}
    last = (labels[each.path] for each in tree.started_at(ROOT) if each.path in labels)
    return [_term(tree, label, label.value, params) for label in last]


def _chain(tree: Tree, params: TrainParams) -> Iterator[Term]:
    """A step's score is the chance that it is right, given that those before it are. A solution passes if all are.

    So a pass says that each step is right, a failure only that some step is wrong, and a step label which.
    """
    judged = [label for label in tree.labels if not label.visits and label.source != TEACHER_OUTCOME]
    values = {label.node: label_value(label, params) for label in judged}
    yield from (_term(tree, label, label_value(label, params), params) for label in judged)

    passed, failed = _outcomes_in_labels(tree, values, params)
    for log in tree.logs if params.weight_of(OUTCOME) else []:
        # Other logs' outcomes are among the labels. An error that is known explains a failure, and belies a pass.
        known = [values[node] for node in _prefixes(log.path) if node in values]
        if log.correct is not None and known and min(known) >= 0.5:
            if log.correct:
                passed |= dict.fromkeys(_prefixes(log.path), params.weight_of(OUTCOME))
            else:
                failed[log.path] = params.weight_of(OUTCOME)

    yield from (Term((node,), 1.0, weight) for node, weight in passed.items() if node not in values)
    errors = {node for node, value in values.items() if value < 0.5} | (failed.keys() - passed.keys())
    for path, weight in failed.items():
        suspects = tuple(node for node in _prefixes(path) if node not in passed and node not in values)
        if suspects and errors.isdisjoint(_prefixes(path[:-1])):
            yield Term(suspects, 0.0, weight)


def _outcomes_in_labels(tree: Tree, judged: Mapping[Node, float], params: TrainParams) -> tuple[Paths, Paths]:
    """The steps that have led to a pass, and the paths that are known to hold an error."""
    labels = {label.node: label for label in tree.labels if label.node not in judged}
    inner, probed = {node[:-1] for node in labels}, {rollout.start for rollout in tree.rollouts}

    def is_labelled(node: Node, outcome: Label) -> bool:
        """A step that lost its label to a review or a judge is settled in another tree."""
        return outcome.source == TEACHER_OUTCOME or node in labels or node in judged

    passed, failed = Paths(), Paths()
    for path, label in labels.items():
        weight, node = label_weight(tree, label, params), path
        if label.value > 0:
            while node and node not in passed and is_labelled(node, label):
                passed[node], node = weight, node[:-1]
        # A step in the middle of a failed solution is blamed only if rollouts from it failed too.
        elif path not in inner or path in probed or label.source == ADAPTIVE:
            failed |= {path: weight} if all(is_labelled(each, label) for each in _prefixes(path)) else {}
    return passed, failed


def _prefixes(path: Node) -> Iterator[Node]:
    return (path[:depth] for depth in range(1, len(path) + 1))


SOFT = Objective(_soft, predicts_success=True)
HARD = Objective(_hard)
VISIT_WEIGHTED = Objective(_visit_weighted, predicts_success=True)
PAIRWISE = Objective(_pairs, bradley_terry, steps_per_term=2)
THREE_CLASS = Objective(_three_class, categorical, classes=3)
OUTCOME_ONLY = Objective(_outcomes, aggregation="last", predicts_success=True, on_whole_solutions=True)
CHAIN = Objective(_chain, is_chained=True)
