"""The built-in objectives in which each label is a target of its own."""

from collections.abc import Iterator
from itertools import combinations

from prmflow.config.training import Train
from prmflow.core.tree import ROOT, Label, Tree
from prmflow.training.losses import bradley_terry, categorical
from prmflow.training.objective import Objective, Term, label_value, label_weight

NEGATIVE, NEUTRAL, POSITIVE = range(3)


def _term(tree: Tree, label: Label, target: float, params: Train, weight: float = 1.0) -> Term:
    return Term((label.node,), target, weight * label_weight(tree, label, params))


def _soft(tree: Tree, params: Train) -> list[Term]:
    return [_term(tree, label, label_value(label, params), params) for label in tree.labels]


def _hard(tree: Tree, params: Train) -> list[Term]:
    return [_term(tree, label, float(label_value(label, params) > 0), params) for label in tree.labels]


def _visit_weighted(tree: Tree, params: Train) -> list[Term]:
    return [_term(tree, label, label_value(label, params), params, max(label.visits, 1)) for label in tree.labels]


def _three_class(tree: Tree, params: Train) -> Iterator[Term]:
    for label in tree.labels:
        yield _term(tree, label, NEUTRAL if label.neutral else POSITIVE if label.value > 0 else NEGATIVE, params)


def _pairs(tree: Tree, params: Train) -> Iterator[Term]:
    for siblings in tree.siblings():
        for better, worse in combinations(sorted(siblings, key=lambda label: -label_value(label, params)), 2):
            p, q = label_value(better, params), label_value(worse, params)
            # Rounded, or 0.8 - 0.1 would pass a gap of 0.7.
            if round(p - q, 9) > params.pair_gap and better.node != worse.node:
                # OmegaPRM's rule is for two steps that can both succeed. One that never does loses outright.
                is_soft = params.pair_target == "soft" and q > 0
                weight = (label_weight(tree, better, params) + label_weight(tree, worse, params)) / 2
                yield Term((better.node, worse.node), (1 + p - q) / 2 if is_soft else 1.0, weight)


def _outcomes(tree: Tree, params: Train) -> list[Term]:
    labels = {label.node: label for label in tree.labels}
    last = (labels[each.path] for each in tree.started_at(ROOT) if each.path in labels)
    return [_term(tree, label, label.value, params) for label in last]


SOFT = Objective(_soft, predicts_success=True)
HARD = Objective(_hard)
VISIT_WEIGHTED = Objective(_visit_weighted, predicts_success=True)
PAIRWISE = Objective(_pairs, bradley_terry, steps_per_term=2)
THREE_CLASS = Objective(_three_class, categorical, classes=3)
OUTCOME = Objective(_outcomes, aggregation="last", predicts_success=True, on_whole_solutions=True)
