"""What each loss makes of a tree's labels."""

from collections import Counter
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

from prmflow.annotators.visits import with_visits
from prmflow.config.training import Train
from prmflow.core.errors import InputError
from prmflow.core.tree import ROOT, Label, Node, Tree

NEGATIVE, NEUTRAL, POSITIVE = range(3)


class Term(NamedTuple):
    nodes: tuple[Node, ...]
    """One step, or a pair."""
    target: float
    weight: float = 1.0


def tree_terms(tree: Tree, params: Train, counts: Counter[str]) -> list[Term]:
    """Adds to `counts` the labels that are left out, and the sources of the rest."""
    # Earlier releases stored adaptive labels with no count.
    labels = _usable(with_visits(tree.labels, tree), params, counts)
    counts.update(f"labels_from.{label.source}" for label in labels)
    if params.loss == "pairwise":
        return [term for siblings in Tree(tree.problem, labels=labels).siblings() for term in _pairs(siblings, params)]
    if params.loss == "outcome":
        values = {label.node: label.value for label in labels}
        return [Term((each.path,), values[each.path]) for each in tree.started_at(ROOT) if each.path in values]
    return [_single(label, params) for label in labels]


def nothing_to_learn(params: Train, counts: Counter[str]) -> InputError:
    unit, remedy = "labels", "Loosen those limits."
    if params.loss == "pairwise":
        unit = "pairs"
        remedy = f"No two siblings differ by more than train.pair_gap ({params.pair_gap}). Lower it, or annotate more."
    return InputError(
        f"No {unit} are left to train on: {counts['labels_past_max_length']} lie past train.max_length "
        f"({params.max_length}), and {counts['labels_under_min_visits']} labels have fewer than train.min_visits "
        f"({params.min_visits}). {remedy}"
    )


def _usable(labels: list[Label], params: Train, counts: Counter[str]) -> list[Label]:
    kept = [label for label in labels if not 0 < label.visits < params.min_visits]
    counts["labels_under_min_visits"] += len(labels) - len(kept)
    if not params.stop_at_first_error:
        return kept
    errors = {label.node for label in kept if label.value == 0}
    before = [label for label in kept if errors.isdisjoint(label.node[:end] for end in range(len(label.node)))]
    counts["labels_after_first_error"] += len(kept) - len(before)
    return before


def _value(label: Label, params: Train) -> float:
    return float(params.neutral == "positive") if label.neutral else label.value


def _single(label: Label, params: Train) -> Term:
    value = _value(label, params)
    if params.loss == "three_class":
        return Term((label.node,), NEUTRAL if label.neutral else POSITIVE if value > 0 else NEGATIVE)
    if params.loss == "visit_weighted":
        return Term((label.node,), value, max(label.visits, 1))
    return Term((label.node,), float(value > 0) if params.loss == "hard" else value)


def _pairs(siblings: list[Label], params: Train) -> Iterable[Term]:
    for better, worse in combinations(sorted(siblings, key=lambda label: -_value(label, params)), 2):
        p, q = _value(better, params), _value(worse, params)
        # Rounded, or 0.8 - 0.1 would pass a gap of 0.7.
        if round(p - q, 9) > params.pair_gap and better.node != worse.node:
            # OmegaPRM's rule is for two steps that can both end right. One that never does loses outright.
            yield Term((better.node, worse.node), (1 + p - q) / 2 if params.pair_target == "soft" and q > 0 else 1.0)
