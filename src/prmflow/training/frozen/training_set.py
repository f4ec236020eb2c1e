"""The training set of a linear head: the loss terms, and the labelled solutions that evaluate the head."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from prmflow.config.model_stages import TrainParams
from prmflow.core.labels import LabelledSolution, solutions_of
from prmflow.core.tree import MUTATION, OUTCOME, Node, Tree
from prmflow.model.encoder import Encoded
from prmflow.model.prefixes import trie_size
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.objective import Loss, Term, all_right, get_objective
from prmflow.training.terms import Lesson, lessons, nothing_to_learn

FOLDS = 5
DECOYED_PROBLEMS = 100
"""A linear head learns what decoys teach from this many, and each costs a forward pass."""


class LabelledSteps(NamedTuple):
    """A labelled solution, up to its first error."""

    steps: list[int]
    source: int
    has_error: bool
    is_located: bool
    """Whether the error is known to be in the last step. A wrong outcome says only that it is in some step."""
    is_synthetic: bool
    """Whether it is a reference solution or a mutant of one, and so not written by a model."""


@dataclass(frozen=True)
class Terms:
    """Loss terms over rows of features. A term has one or two groups of rows. A group is right if all its rows are."""

    rows: Tensor  # [members]
    groups: Tensor  # [members]
    arity: int
    targets: Tensor  # [terms], as are the rest
    weights: Tensor
    folds: Tensor
    sources: Tensor

    def losses(self, logits: Tensor, loss: Loss) -> Tensor:
        """Maps logits [rows, ..., classes] to losses [terms, ...]."""
        grouped = all_right(logits[self.rows], self.groups, self.arity * len(self.targets))
        own = grouped.unflatten(0, (-1, self.arity)).movedim(1, -2)
        shape = own.shape[:-2]
        return loss(own.flatten(0, -3), self.targets.repeat_interleave(shape[1:].numel())).view(shape)


@dataclass(frozen=True)
class TrainingSet:
    parts: dict[str, list[Encoded]]
    """The parts of each problem's steps. Their rows of features are in this order."""
    folds: Tensor  # [rows]
    steps: Tensor  # [rows]
    terms: Terms
    endings: Terms
    solutions: list[LabelledSteps]
    counts: Counter[str]
    own_targets: set[float]
    """The targets that occur in the data. Decoys have both kinds, and are no reason to train on data that has one."""

    def of_steps(self, logits: Tensor) -> Tensor:
        return all_right(logits, self.steps, int(self.steps[-1]) + 1)


def build_examples(trees: Iterable[Tree], store: FeatureStore, params: TrainParams) -> TrainingSet:
    builder = _Builder(store, params)
    for lesson in lessons(trees, store.encoder, params, builder.counts, DECOYED_PROBLEMS):
        builder.add(lesson)
    return builder.training_set()


_Terms = list[tuple[str, Term]]
"""Each with the id of its problem."""


class _Builder:
    def __init__(self, store: FeatureStore, params: TrainParams) -> None:
        self._store, self._params, self._objective, self.counts = store, params, get_objective(params), Counter[str]()
        self._terms, self._decoys, self._endings = _Terms(), _Terms(), _Terms()
        self._solutions = list[tuple[str, list[Node], bool, bool, bool]]()
        self._encoded = defaultdict[str, dict[Node, list[Encoded]]](dict)
        """Each problem's steps that need features."""
        self._folds, self._sources = dict[str, int](), dict[str, str]()
        self._too_long = defaultdict[str, list[Node]](list)

    def add(self, lesson: Lesson) -> None:
        tree, objective = lesson.tree, self._objective
        for term in lesson.terms:
            obstacle = self._encode(tree, term.nodes)
            self.counts[obstacle or objective.unit] += 1
            if obstacle and objective.is_chained:  # The steps that can be read take the blame.
                term = term._replace(nodes=tuple(node for node in term.nodes if not self._encode(tree, [node])))
                obstacle = None if term.nodes else obstacle
            if not obstacle:
                self._terms += self._readable(tree, _on_every_step(term) if objective.on_whole_solutions else [term])
        is_synthetic = not tree.rollouts and all(label.source == MUTATION for label in tree.labels)
        for solution in solutions_of(tree) if tree.problem.id in self._encoded else []:
            nodes, has_error, is_located = _judged_nodes(solution)
            if nodes and not self._encode(tree, nodes):
                self._solutions.append((tree.problem.id, nodes, has_error, is_located, is_synthetic))
        self._decoys += self._readable(tree, lesson.decoys)
        self._endings += self._readable(tree, lesson.endings)

    def _readable(self, tree: Tree, terms: Iterable[Term]) -> _Terms:
        return [(tree.problem.id, term) for term in terms if not self._encode(tree, term.nodes)]

    def _encode(self, tree: Tree, nodes: Sequence[Node]) -> str | None:
        """Keeps all the steps, or keeps none and returns the reason."""
        problem, params, new = tree.problem, self._params, {}
        known, too_long = self._encoded.get(problem.id, {}), self._too_long[problem.id]
        for node in nodes:
            # A log may go on far past the limit, and each of those steps would be tokenised from its start.
            if any(node[: len(start)] == start for start in too_long):
                return "labels_past_max_length"
            new[node] = parts = known.get(node) or self._store.encoder.last_step(problem.question, node)
            if not parts:
                return "labels_hidden"
            if len(parts[-1].tokens) > params.max_length:
                if tree.logs and params.view == "full":  # In other views, a later step may have a shorter sequence.
                    too_long.append(node)
                return "labels_past_max_length"
        self._encoded[problem.id] |= new
        self._folds.setdefault(problem.id, int(problem.place(f"fold {params.seed}") * FOLDS))
        self._sources.setdefault(problem.id, tree.source)
        return None

    def training_set(self) -> TrainingSet:
        if not self._terms:
            raise nothing_to_learn(self._objective, self._params, self.counts)
        steps = [(problem, node) for problem, own in self._encoded.items() for node in own]
        numbers = {step: number for number, step in enumerate(steps)}
        sizes = [sum(map(self._store.rows_of, self._encoded[problem][node])) for problem, node in steps]
        rows = {step: range(*span) for step, span in zip(steps, pairwise([0, *accumulate(sizes)]), strict=True)}
        names = sorted(set(self._sources.values()))
        sources = {problem: names.index(source) for problem, source in self._sources.items()}

        def tensors(own: _Terms, groups: Sequence[Sequence[int]]) -> Terms:
            return Terms(
                rows=torch.tensor([row for group in groups for row in group], dtype=torch.long),
                groups=torch.repeat_interleave(torch.tensor(list(map(len, groups)), dtype=torch.long)),
                arity=len(groups) // max(len(own), 1),
                targets=torch.tensor([float(term.target) for _, term in own]),
                weights=torch.tensor([float(term.weight) for _, term in own]),
                folds=torch.tensor([self._folds[problem] for problem, _ in own]),
                sources=torch.tensor([sources[problem] for problem, _ in own]),
            )

        terms = self._terms + self._decoys
        groups: list[Sequence[int]] = [rows[problem, node] for problem, term in terms for node in term.nodes]
        if self._objective.is_chained:
            groups = [[row for node in term.nodes for row in rows[problem, node]] for problem, term in terms]
        parts = {problem: [part for each in own.values() for part in each] for problem, own in self._encoded.items()}
        tokens = sum(trie_size(each.tokens for each in own) for own in parts.values())
        self.counts.update(decoys=len(self._decoys), problems=len(parts), tokens_per_epoch=tokens)
        step_of_row = torch.repeat_interleave(torch.tensor(sizes))
        return TrainingSet(
            parts=parts,
            folds=torch.tensor([self._folds[problem] for problem, _ in steps])[step_of_row],
            steps=step_of_row,
            terms=tensors(terms, groups),
            endings=tensors(self._endings, [rows[problem, term.nodes[0]][-1:] for problem, term in self._endings]),
            solutions=[
                LabelledSteps([numbers[problem, node] for node in nodes], sources[problem], *verdict)
                for problem, nodes, *verdict in self._solutions
            ],
            counts=self.counts,
            own_targets={term.target for _, term in self._terms},
        )


def _on_every_step(term: Term) -> list[Term]:
    """Every step of a solution learns its outcome, and together they weigh as one label."""
    [path] = term.nodes
    return [Term((path[:depth],), term.target, term.weight / len(path)) for depth in range(1, len(path) + 1)]


def _judged_nodes(solution: LabelledSolution) -> tuple[list[Node], bool, bool]:
    """The steps that have a verdict, whether one of them is wrong, and whether that is known to be the last."""
    error = solution.first_error()
    label = solution.labels[error] if error >= 0 else None
    is_located = label is not None and not label.is_outcome and label.source != OUTCOME
    length = error + 1 if is_located else len(solution.labels)
    depths = [depth for depth in range(1, length + 1) if solution.labels[depth - 1] or not solution.is_log]
    return [solution.steps[:depth] for depth in depths], error >= 0, is_located
