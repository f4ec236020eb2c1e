"""Counting the rollouts behind each label of the adaptive annotator."""

from collections import Counter
from dataclasses import replace

from prmflow.core.nodes import Trie
from prmflow.core.tree import ADAPTIVE, Label, Tree


def with_visits(labels: list[Label], tree: Tree) -> list[Label]:
    """Fills in the `visits` of adaptive labels: the graded rollouts that contain the step.

    Unlike `Tree.tally`, it includes those that start after the step, since a correct one shows the step is correct.
    """
    if not any(map(_is_uncounted, labels)):
        return labels
    trie = Trie()
    graded = (each for each in tree.rollouts if each.correct is not None and not each.one_step)
    visits = Counter(number for each in graded for number in trie.walk(each.path))
    return [replace(each, visits=visits[trie.add(each.held_node)]) if _is_uncounted(each) else each for each in labels]


def _is_uncounted(label: Label) -> bool:
    return label.source == ADAPTIVE and not label.visits
