"""One likelihood for outcomes and step labels.

A step's score is the chance that it is right, given that those before it are, and a solution passes if all its steps
are right. So a pass says that each step is right, a failure only that some step is wrong, and a step label which.
"""

from collections.abc import Iterator, Mapping

from prmflow.config.training import Train
from prmflow.core.tree import ADAPTIVE, OUTCOME, TEACHER_OUTCOME, Label, Node, Tree
from prmflow.training.objective import Objective, Term, label_value, label_weight

Paths = dict[Node, float]
"""Solutions, or beginnings of them, each with its weight."""


def _chain(tree: Tree, params: Train) -> Iterator[Term]:
    judged = [label for label in tree.labels if not label.visits and label.source != TEACHER_OUTCOME]
    values = {label.node: label_value(label, params) for label in judged}
    yield from (Term((label.node,), label_value(label, params), label_weight(tree, label, params)) for label in judged)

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


def _outcomes_in_labels(tree: Tree, judged: Mapping[Node, float], params: Train) -> tuple[Paths, Paths]:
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


CHAIN = Objective(_chain, is_chained=True)
