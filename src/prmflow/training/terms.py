"""From trees to the terms of the loss, for both trainers, and what follows from the terms that a model has learnt."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.labels import with_visits
from prmflow.core.problem import SOURCE
from prmflow.core.progress import beat, note
from prmflow.core.tree import DECOY, REVIEW, Node, Tree
from prmflow.model.encoder import Encoder, fits
from prmflow.model.scores import AGGREGATIONS, DECIDED_BY_AN_ERROR
from prmflow.training.decoys import with_decoys
from prmflow.training.objective import Objective, Term, get_objective, label_weight


class Lesson(NamedTuple):
    """What one tree teaches."""

    tree: Tree
    terms: list[Term]
    decoys: list[Term]
    endings: list[Term]
    """The targets of `finished`."""


def lessons(
    trees: Iterable[Tree], encoder: Encoder, params: TrainParams, counts: Counter[str], most_decoyed: int | None = None
) -> Iterator[Lesson]:
    objective, is_readable = get_objective(params), partial(fits, encoder, limit=params.max_length)
    counts.update(labels_past_max_length=0, labels_hidden=0)  # The metrics have these even if there are none.
    for tree, decoys in with_decoys(trees, encoder.scoring, is_readable, most_decoyed):
        beat()
        terms, made_up = tree_terms(tree, objective, params, counts), Tree(tree.problem, labels=decoys.labels)
        decoyed = tree_terms(made_up, objective, params, Counter()) if decoys.labels else []
        yield Lesson(tree, terms, decoyed, [Term((node,), target) for node, target in decoys.endings.items()])


def tree_terms(tree: Tree, objective: Objective, params: TrainParams, counts: Counter[str]) -> list[Term]:
    """A tree's loss terms. Also counts in `counts` the dropped labels, and the sources of the rest."""
    # Earlier releases stored adaptive labels with no count.
    weighed = [label for label in with_visits(tree.labels, tree) if label_weight(tree, label, params)]
    labels = [label for label in weighed if not 0 < label.visits < params.min_visits]
    counts["labels_under_min_visits"] += len(weighed) - len(labels)
    if params.stop_at_first_error and not objective.is_chained:  # A chain needs all the steps that may be at fault.
        errors, before = {label.node for label in labels if label.value == 0}, len(labels)
        labels = [label for label in labels if errors.isdisjoint(label.node[:end] for end in range(len(label.node)))]
        counts["labels_after_first_error"] += before - len(labels)
    counts.update(f"labels_from.{label.source}" for label in labels)
    terms = list(objective.terms(Tree(tree.problem, tree.rollouts, labels), params))
    if not objective.is_chained and any(len(term.nodes) != objective.steps_per_term for term in terms):
        raise InputError(
            f"Each Term of {params.loss} must hold a tuple of {objective.steps_per_term} nodes, as in "
            "Term((label.node,), target). Fix it, or its steps_per_term."
        )
    return terms


def nothing_to_learn(objective: Objective, params: TrainParams, counts: Counter[str]) -> InputError:
    remedy = f"Loosen those limits{', or raise a 0 in train.source_weights' if params.source_weights else ''}."
    if objective.steps_per_term > 1:
        remedy = f"No two siblings differ by more than train.pair_gap ({params.pair_gap}). Lower it, or annotate more."
    return InputError(
        f"No {objective.unit} are left to train on: {counts['labels_past_max_length']} lie past train.max_length "
        f"({params.max_length}), and {counts['labels_under_min_visits']} labels have fewer than train.min_visits "
        f"({params.min_visits}). {remedy}"
    )


def warn_of_unknown_sources(trees: Iterable[Tree], params: TrainParams) -> None:
    """A misspelt name would otherwise weigh nothing, in silence. Reviews may be yet to come."""
    if not (named := params.source_weights.keys() - {REVIEW, DECOY}):
        return
    sources = set[str]()
    for tree in trees:
        sources.update(label.source for label in tree.labels)
        if tree.labels and SOURCE in tree.problem.extra:
            sources.add(str(tree.problem.extra[SOURCE]))
    if unknown := sorted(named - sources):
        note(
            f"warning: train.source_weights names {', '.join(unknown)}, and no training label is from there. The "
            f"sources are {', '.join(sorted(sources)):.300}."
        )


def suitable_aggregations(trees: Iterable[Tree], params: TrainParams, is_a_reward: bool = False) -> tuple[str, ...]:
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


def _first_errors(tree: Tree, objective: Objective, params: TrainParams) -> dict[Node, bool]:
    """Each first error that training met, and whether it also met a wrong step after it."""
    errors = {label.node for label in tree.labels if label.value == 0}
    depths, found = sorted(set(map(len, errors))), dict[Node, bool]()
    for node in errors & {node for term in tree_terms(tree, objective, params, Counter()) for node in term.nodes}:
        first = next(node[:depth] for depth in depths if node[:depth] in errors)
        found[first] = found.get(first, False) or node != first
    return found
