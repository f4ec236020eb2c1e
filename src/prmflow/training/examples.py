"""Fine-tuning's training set: labelled trees, or reference solutions for SFT, as packed rows with targets."""

import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.steps import split_after
from prmflow.core.tree import Tree
from prmflow.hardware.devices import to_device
from prmflow.model.encoder import Encoder
from prmflow.model.packing import Bundle, Mark, pack
from prmflow.model.prefixes import Tokens, trie_size
from prmflow.training.objective import Loss, Term, all_right, binary, categorical, get_objective
from prmflow.training.terms import lessons, nothing_to_learn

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
    has_endings: bool = False
    """Whether the model has that output."""
    counts: Counter[str] = field(default_factory=Counter)
    """What was kept, and what was left out for which reason."""

    def add_term(self, target: float, weight: float, is_ending: bool = False) -> int:
        """Adds a loss term, and returns the number of its first mark."""
        self.targets.append(target)
        self.weights.append(weight)
        self.is_ending.append(is_ending)
        self.has_endings |= is_ending
        return (len(self.targets) - 1) * self.arity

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
            own = terms[places[:, 0]]
            targets, weights = (to_device(np.asarray(each)[own], device) for each in (self.targets, self.weights))
            return (loss(outputs[to_device(places, device)], targets) * weights).sum()

        is_ending = np.asarray(self.is_ending)[terms].astype(bool)
        total = summed(self.loss, grouped[:, :-1] if self.has_endings else grouped, ~is_ending, self.arity)
        return total + summed(binary, grouped[:, -1:], is_ending, 1) if self.has_endings else total

    def add_problem(self, problem_id: str, bundles: list[Bundle]) -> None:
        if bundles:
            self.problems.append(bundles)
            self.problem_ids.append(problem_id)
        self.counts.update(problems=int(bool(bundles)), tokens_per_epoch=tokens_in(bundles))


def tokens_in(bundles: Iterable[Bundle]) -> int:
    return sum(len(row) for rows in bundles for row in rows)


def build_examples(trees: Iterable[Tree], encoder: Encoder, params: TrainParams, branching: bool) -> Examples:
    objective = get_objective(params)
    examples = Examples(objective.loss, objective.steps_per_term, branching)
    counts = examples.counts

    def mark(question: str, term: Term, left_out: Counter[str]) -> list[Marked]:
        """Adds the term, and returns the paths with its marks. There are none if it cannot be read."""
        steps = [[part.tokens for part in encoder.last_step(question, node)] for node in term.nodes]
        readable = [parts for parts in steps if parts and len(parts[-1]) <= params.max_length]
        if len(readable) < len(steps):
            left_out["labels_past_max_length" if all(steps) else "labels_hidden"] += 1
            if not (objective.is_chained and readable):  # In a chain, the steps that can be read take the blame.
                return []
        if not objective.on_whole_solutions:
            return _at_ends(readable, examples.add_term(term.target, term.weight), objective.is_chained)
        # Every token of the solution learns its outcome, and together they weigh as one label.
        positions = range(len(encoder.question(question)), len(path := readable[0][-1]))
        weight = term.weight / len(positions)
        return [(path, [(position, examples.add_term(term.target, weight)) for position in positions])]

    for tree, terms, decoys, endings in lessons(trees, encoder, params, counts):
        question, groups = tree.problem.question, []
        for _, siblings in groupby(terms, key=lambda term: term.nodes[0][:-1]):
            marked = [mark(question, term, counts) for term in siblings]
            counts[objective.unit] += sum(map(bool, marked))
            groups.append([path for paths in marked for path in paths])
        for term in decoys:
            groups.append(mark(question, term, Counter()))
            counts["decoys"] += bool(groups[-1])
        for [node], target, weight in endings:
            if (path := encoder.up_to_last_step(question, node)) and len(path) <= params.max_length:
                groups.append([(path, [(len(path) - 1, examples.add_term(target, weight, is_ending=True))])])
        # In that view each step is a sequence of its own.
        if examples.arity == 1 and not (objective.is_chained and params.view == "last_expression"):
            rows = pack((path for group in groups for path in group), params.micro_batch_tokens, branching)
            examples.add_problem(tree.problem.id, [[row] for row in rows])
        else:
            examples.add_problem(tree.problem.id, _bundle_siblings(groups, params.micro_batch_tokens, branching))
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


def _at_ends(steps: Sequence[Sequence[Tokens]], first: int, is_chained: bool) -> list[Marked]:
    """Marks the end of each part of each step. The steps are numbered from `first`, which a chain's all share."""
    marked = list[Marked]()
    for place, parts in enumerate(steps):
        marks = [(len(part) - 1, first if is_chained else first + place) for part in parts]
        # On one path, the marks cannot be packed into different rows.
        if marked and is_chained and parts[-1][: len(marked[-1][0])] == marked[-1][0]:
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
