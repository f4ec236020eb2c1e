"""The training set of a linear head: the loss terms, and the labelled solutions that evaluate the head."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from prmflow.config.training import Train
from prmflow.core.progress import beat
from prmflow.core.tree import MUTATION, OUTCOME, Node, Tree
from prmflow.data.labels.solutions import LabelledSolution, solutions_of
from prmflow.inference.prefixes import trie_size
from prmflow.reward.encoder import Encoded, Encoder
from prmflow.training.objective import Term, get_objective
from prmflow.training.terms import nothing_to_learn, tree_terms

FOLDS = 5

Step = tuple[str, Node]
"""A problem's id, and the path to one of its steps."""


class LabelledRows(NamedTuple):
    """A labelled solution, up to its first error."""

    rows: list[int]
    has_error: bool
    is_located: bool
    """Whether the error is known to be in the last row. A wrong outcome says only that it is in some row."""
    is_synthetic: bool
    """Whether it is a reference solution or a mutant of one, and so not written by a model."""


@dataclass(frozen=True)
class Examples:
    steps: dict[str, list[Encoded]]
    """Each problem's steps. Each step is one row of features, in this order."""
    folds: Tensor  # [rows]
    sources: Tensor  # [rows]
    terms: Tensor  # [terms, steps in a term], of rows
    targets: Tensor  # [terms]
    weights: Tensor  # [terms]
    solutions: list[LabelledRows]
    counts: Counter[str]


def build_examples(trees: Iterable[Tree], encoder: Encoder, params: Train) -> Examples:
    objective, counts = get_objective(params), Counter(labels_past_max_length=0, labels_hidden=0)
    encoded: dict[str, dict[Node, Encoded]] = defaultdict(dict)
    origins: dict[str, tuple[int, str]] = {}
    terms: list[tuple[str, Term]] = []
    too_long: list[Node] = []
    solutions: list[tuple[list[Step], bool, bool, bool]] = []

    def add(tree: Tree, nodes: Iterable[Node]) -> str | None:
        """Adds all the steps, or adds none and returns the reason."""
        known, nodes = encoded.get(tree.problem.id, {}), list(nodes)
        # A log may go on far past the limit, and each of those steps would be tokenised from its start.
        if any(node[: len(start)] == start for start in too_long for node in nodes):
            return "labels_past_max_length"
        new = {node: known.get(node) or encoder.last_step(tree.problem.question, node) for node in nodes}
        if not all(new.values()):
            return "labels_hidden"
        if past := [node for node, each in new.items() if each and len(each.tokens) > params.max_length]:
            if tree.logs and params.view == "full":  # In other views, a later step may have a shorter sequence.
                too_long.append(min(past, key=len))
            return "labels_past_max_length"
        encoded[tree.problem.id] |= {node: each for node, each in new.items() if each}
        origins.setdefault(tree.problem.id, (int(tree.problem.place(f"fold {params.seed}") * FOLDS), tree.source))
        return None

    for tree in trees:
        beat()
        too_long.clear()
        for term in tree_terms(tree, objective, params, counts):
            reason = add(tree, term.nodes)
            counts[reason or objective.unit] += 1
            parts = _on_every_step(term) if objective.on_whole_solutions else [term]
            terms += [(tree.problem.id, each) for each in parts if not (reason or add(tree, each.nodes))]
        is_synthetic = not tree.rollouts and all(label.source == MUTATION for label in tree.labels)
        for solution in solutions_of(tree) if tree.problem.id in encoded else []:
            nodes, is_located = _judged_nodes(solution)
            if nodes and not add(tree, nodes):
                steps = [(tree.problem.id, node) for node in nodes]
                solutions.append((steps, solution.first_error() >= 0, is_located, is_synthetic))
    if not terms:
        raise nothing_to_learn(objective, params, counts)

    rows = {step: row for row, step in enumerate((problem, node) for problem, own in encoded.items() for node in own)}
    names = sorted({source for _, source in origins.values()})
    tokens = sum(trie_size(each.tokens for each in own.values()) for own in encoded.values())
    counts.update(problems=len(encoded), tokens_per_epoch=tokens)
    return Examples(
        steps={problem: list(own.values()) for problem, own in encoded.items()},
        folds=torch.tensor([origins[problem][0] for problem, _ in rows]),
        sources=torch.tensor([names.index(origins[problem][1]) for problem, _ in rows]),
        terms=torch.tensor([[rows[problem, node] for node in term.nodes] for problem, term in terms]),
        targets=torch.tensor([float(term.target) for _, term in terms]),
        weights=torch.tensor([float(term.weight) for _, term in terms]),
        solutions=[LabelledRows([rows[step] for step in steps], *verdict) for steps, *verdict in solutions],
        counts=counts,
    )


def _on_every_step(term: Term) -> list[Term]:
    """Every step of a solution learns its outcome, and together they weigh as one label."""
    [path] = term.nodes
    return [Term((path[:depth],), term.target, term.weight / len(path)) for depth in range(1, len(path) + 1)]


def _judged_nodes(solution: LabelledSolution) -> tuple[list[Node], bool]:
    error = solution.first_error()
    label = solution.labels[error] if error >= 0 else None
    is_located = label is not None and not label.is_outcome and label.source != OUTCOME
    length = error + 1 if is_located else len(solution.labels)
    depths = [depth for depth in range(1, length + 1) if solution.labels[depth - 1] or not solution.is_log]
    return [solution.steps[:depth] for depth in depths], is_located
