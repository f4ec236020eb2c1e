"""Which ways to combine step scores suit a model, given what it was trained on."""

from collections import Counter
from collections.abc import Iterable

from prmflow.config.training import Train
from prmflow.core.tree import Node, Tree
from prmflow.reward.scores import AGGREGATIONS, DECIDED_BY_AN_ERROR
from prmflow.training.objective import Objective, get_objective
from prmflow.training.terms import tree_terms


def suitable_aggregations(trees: Iterable[Tree], params: Train, is_a_reward: bool = False) -> tuple[str, ...]:
    """What `evaluate.aggregation: auto` may choose from, the default first.

    `last` and `mean` rely on the scores after an error. Those mean something only if the model sees the earlier
    steps, and has learnt from most of its errors that what follows one is wrong too. Padding can raise both, so
    neither suits a model that `is_a_reward`, which any with the output `finished` is meant to be.
    """
    objective = get_objective(params)
    if objective.aggregation:
        return (objective.aggregation,)
    if is_a_reward or params.view == "last_expression":
        return DECIDED_BY_AN_ERROR
    followed = Counter(each for tree in trees for each in _first_errors(tree, objective, params).values())
    return tuple(AGGREGATIONS) if followed[True] > followed[False] else DECIDED_BY_AN_ERROR


def _first_errors(tree: Tree, objective: Objective, params: Train) -> dict[Node, bool]:
    """Each first error that training met, and whether it also met a wrong step after it."""
    errors = {label.node for label in tree.labels if label.value == 0}
    depths, found = sorted(set(map(len, errors))), dict[Node, bool]()
    for node in errors & {node for term in tree_terms(tree, objective, params, Counter()) for node in term.nodes}:
        first = next(node[:depth] for depth in depths if node[:depth] in errors)
        found[first] = found.get(first, False) or node != first
    return found
