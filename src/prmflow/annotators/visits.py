"""The rollouts behind a label of the adaptive search."""

from collections import Counter
from dataclasses import replace

from prmflow.core.nodes import Trie
from prmflow.core.tree import ADAPTIVE, Label, Tree


def with_visits(labels: list[Label], tree: Tree) -> list[Label]:
    """Counts, for each adaptive label that has no count, the graded rollouts that hold its step.

    A tally leaves out those that start below the step. The belief does not: one that ends right shows it to be sound.
    """
    if not any(map(_is_uncounted, labels)):
        return labels
    trie = Trie()
    graded = (each for each in tree.rollouts if each.correct is not None and not each.one_step)
    visits = Counter(number for each in graded for number in trie.walk(each.path))
    return [replace(each, visits=visits[trie.add(each.held_node)]) if _is_uncounted(each) else each for each in labels]


def _is_uncounted(label: Label) -> bool:
    return label.source == ADAPTIVE and not label.visits
