"""The built-in objectives."""

from collections.abc import Iterator
from itertools import combinations

from prmflow.config.training import Train
from prmflow.core.tree import ROOT, Label, Tree
from prmflow.training.losses import bradley_terry, categorical
from prmflow.training.objective import Objective, Term

NEGATIVE, NEUTRAL, POSITIVE = range(3)


def _value(label: Label, params: Train) -> float:
    return float(params.neutral == "positive") if label.neutral else label.value


def _soft(tree: Tree, params: Train) -> list[Term]:
    return [Term((label.node,), _value(label, params)) for label in tree.labels]


def _hard(tree: Tree, params: Train) -> list[Term]:
    return [Term((label.node,), float(_value(label, params) > 0)) for label in tree.labels]


def _visit_weighted(tree: Tree, params: Train) -> list[Term]:
    return [Term((label.node,), _value(label, params), max(label.visits, 1)) for label in tree.labels]


def _three_class(tree: Tree, params: Train) -> Iterator[Term]:
    for label in tree.labels:
        yield Term((label.node,), NEUTRAL if label.neutral else POSITIVE if label.value > 0 else NEGATIVE)


def _pairs(tree: Tree, params: Train) -> Iterator[Term]:
    for siblings in tree.siblings():
        for better, worse in combinations(sorted(siblings, key=lambda label: -_value(label, params)), 2):
            p, q = _value(better, params), _value(worse, params)
            # Rounded, or 0.8 - 0.1 would pass a gap of 0.7.
            if round(p - q, 9) > params.pair_gap and better.node != worse.node:
                # OmegaPRM's rule is for two steps that can both succeed. One that never does loses outright.
                is_soft = params.pair_target == "soft" and q > 0
                yield Term((better.node, worse.node), (1 + p - q) / 2 if is_soft else 1.0)


def _outcomes(tree: Tree, params: Train) -> list[Term]:
    values = {label.node: label.value for label in tree.labels}
    return [Term((each.path,), values[each.path]) for each in tree.started_at(ROOT) if each.path in values]


SOFT = Objective(_soft, predicts_success=True)
HARD = Objective(_hard)
VISIT_WEIGHTED = Objective(_visit_weighted, predicts_success=True)
PAIRWISE = Objective(_pairs, bradley_terry, steps_per_term=2)
THREE_CLASS = Objective(_three_class, categorical, classes=3)
OUTCOME = Objective(_outcomes, aggregation="last", predicts_success=True, on_whole_solutions=True)
