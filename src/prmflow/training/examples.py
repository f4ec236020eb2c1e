"""Turning labelled trees, or reference solutions for SFT, into packed rows with targets."""

import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.progress import beat
from prmflow.core.steps import split_after
from prmflow.core.tree import Node, Tree
from prmflow.hardware.devices import to_device
from prmflow.model import encoder as lengths
from prmflow.model.encoder import Encoder
from prmflow.model.packing import Bundle, Mark, pack
from prmflow.model.prefixes import Tokens, trie_size
from prmflow.training.decoys import with_decoys
from prmflow.training.objective import Loss, Objective, Term, all_right, binary, categorical, get_objective
from prmflow.training.terms import decoy_terms, nothing_to_learn, tree_terms

Marked = tuple[Tokens, list[Mark]]


@dataclass
class Examples:
    """A training set. The marks of loss term t are numbered from `t * arity`, and are all in one bundle.

    Marks that share a number are sentences or steps, which count as right if all of them are.
    """

    loss: Loss
    arity: int = 1
    branching: bool = False
    """Whether a row may hold a whole trie, and not only one path."""
    problems: list[list[Bundle]] = field(default_factory=list)
    problem_ids: list[str] = field(default_factory=list)
    """One for each of `problems`."""
    targets: "array[float]" = field(default_factory=lambda: array("f"))
    weights: "array[float]" = field(default_factory=lambda: array("f"))
    is_ending: "array[int]" = field(default_factory=lambda: array("b"))
    """Whether each term trains `finished`, which is the last output. Such a term has one mark."""
    counts: Counter[str] = field(default_factory=Counter)
    """What was kept, and what was left out for which reason."""

    def add_term(self, target: float, weight: float, is_ending: bool = False) -> int:
        """Adds a loss term, and returns the number of its first mark."""
        self.targets.append(target)
        self.weights.append(weight)
        self.is_ending.append(is_ending)
        return (len(self.targets) - 1) * self.arity

    @cached_property
    def has_endings(self) -> bool:
        return any(self.is_ending)

    def mean_target(self) -> float:
        return float(np.average(self.targets, weights=np.multiply(self.weights, np.logical_not(self.is_ending))))

    def weight_of(self, bundles: Iterable[Bundle]) -> float:
        numbers = (np.concatenate([row.marks[:, 1] for row in rows]) for rows in bundles)
        return sum(float(np.asarray(self.weights)[np.unique(own // self.arity)].sum()) for own in numbers)

    def loss_of(self, logits: Tensor, numbers: NDArray[np.int64]) -> Tensor:
        """The weighted sum over the terms whose marks have these numbers and these logits."""
        distinct, groups = np.unique(numbers, return_inverse=True)
        terms, device = distinct // self.arity, logits.device
        grouped = all_right(logits, to_device(groups, device), len(distinct))

        def summed(loss: Loss, outputs: Tensor, chosen: NDArray[np.bool_], arity: int) -> Tensor:
            places = np.flatnonzero(chosen).reshape(-1, arity)
            targets, weights = (np.asarray(each)[terms[places[:, 0]]] for each in (self.targets, self.weights))
            return (
                loss(outputs[to_device(places, device)], to_device(targets, device)) * to_device(weights, device)
            ).sum()

        is_ending = np.asarray(self.is_ending)[terms].astype(bool)
        if not self.has_endings:
            return summed(self.loss, grouped, ~is_ending, self.arity)
        return summed(self.loss, grouped[:, :-1], ~is_ending, self.arity) + summed(
            binary, grouped[:, -1:], is_ending, 1
        )

    def add_problem(self, problem_id: str, bundles: list[Bundle]) -> None:
        if bundles:
            self.problems.append(bundles)
            self.problem_ids.append(problem_id)
        self.counts.update(problems=int(bool(bundles)), tokens_per_epoch=sum(len(r) for rows in bundles for r in rows))


def build_examples(trees: Iterable[Tree], encoder: Encoder, params: TrainParams, branching: bool) -> Examples:
    objective = get_objective(params)
    examples = Examples(objective.loss, objective.steps_per_term, branching)
    counts = examples.counts

    def fits(question: str, path: Node) -> bool:
        return lengths.fits(encoder, question, path, params.max_length)

    for tree, decoys in with_decoys(trees, encoder.scoring, fits):
        beat()
        question, groups = tree.problem.question, []
        mark = partial(_mark, question=question, encoder=encoder, objective=objective, max_length=params.max_length)
        for _, terms in groupby(tree_terms(tree, objective, params, counts), key=lambda term: term.nodes[0][:-1]):
            marked = [mark(term, examples=examples, counts=counts) for term in terms]
            counts[objective.unit] += sum(map(bool, marked))
            groups.append([path for paths in marked for path in paths])
        for term in decoy_terms(tree, decoys, objective, params):
            groups.append(mark(term, examples=examples, counts=Counter()))
            counts["decoys"] += bool(groups[-1])
        for node, target in decoys.endings.items():
            if (path := encoder.up_to_last_step(question, node)) and len(path) <= params.max_length:
                groups.append([(path, [(len(path) - 1, examples.add_term(target, 1, is_ending=True))])])
        # In that view each step is a sequence of its own.
        if examples.arity == 1 and not (objective.is_chained and params.view == "last_expression"):
            rows = pack((path for group in groups for path in group), params.micro_batch_tokens, branching)
            examples.add_problem(tree.problem.id, [[row] for row in rows])
        else:
            examples.add_problem(tree.problem.id, _bundle_siblings(groups, params.micro_batch_tokens, branching))

    counts.update(labels_past_max_length=0, labels_hidden=0)
    if not counts[objective.unit]:
        raise nothing_to_learn(objective, params, counts)
    return examples


def sft_examples(trees: Iterable[Tree], encoder: Encoder, params: TrainParams, branching: bool) -> Examples:
    """Examples for SFT, with a next-token loss on each reference solution and none on its question."""
    examples = Examples(categorical, branching=branching)
    for problem in {tree.problem.id: tree.problem for tree in trees if tree.problem.worked_solution}.values():
        [encoded] = encoder.encode(problem.question, split_after(problem.worked_solution, "\n"))
        if len(tokens := encoded.tokens) > params.max_length:
            examples.counts["solutions_past_max_length"] += 1
            continue
        positions = range(len(encoder.question(problem.question)), len(tokens))
        marks = [(position - 1, examples.add_term(tokens[position], 1)) for position in positions]
        examples.add_problem(problem.id, [pack([(tokens, marks)], len(tokens), branching=False)])
    if not examples.problems:
        raise InputError(f"No worked solution fits train.max_length ({params.max_length}). Raise it.")
    return examples


def _mark(
    term: Term,
    question: str,
    encoder: Encoder,
    objective: Objective,
    max_length: int,
    examples: Examples,
    counts: Counter[str],
) -> list[Marked]:
    steps = [[part.tokens for part in encoder.last_step(question, node)] for node in term.nodes]
    readable = [parts for parts in steps if parts and len(parts[-1]) <= max_length]
    if len(readable) < len(steps):
        counts["labels_past_max_length" if all(steps) else "labels_hidden"] += 1
        if not (objective.is_chained and readable):  # In a chain, the steps that can be read take the blame.
            return []
    if objective.on_whole_solutions:
        # Every token of the solution learns its outcome, and together they weigh as one label.
        positions = range(len(encoder.question(question)), len(path := readable[0][-1]))
        weight = term.weight / len(positions)
        return [(path, [(position, examples.add_term(term.target, weight)) for position in positions])]
    first, marked = examples.add_term(term.target, term.weight), list[Marked]()
    for place, parts in enumerate(readable):
        marks = [(len(part) - 1, first if objective.is_chained else first + place) for part in parts]
        # On one path, the marks cannot be packed into different rows.
        if marked and objective.is_chained and parts[-1][: len(marked[-1][0])] == marked[-1][0]:
            marks = marked.pop()[1] + marks
        marked.append((parts[-1], marks))
    return marked


def _bundle_siblings(groups: Sequence[list[Marked]], capacity: int, branching: bool) -> list[Bundle]:
    """Packs siblings into one bundle, even past `capacity`, since a pairwise loss needs both in one pass."""
    bundles: list[list[Marked]] = []
    for group in sorted(filter(None, groups), key=lambda group: group[0][0]):
        if bundles and branching and trie_size(tokens for tokens, _ in (*bundles[-1], *group)) <= capacity:
            bundles[-1] += group
        else:
            bundles.append(list(group))
    return [pack(paths, sys.maxsize, branching) for paths in bundles]
