"""Turning labelled trees, or reference solutions for SFT, into packed rows with targets."""

import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from prmflow.config.training import Train
from prmflow.core.errors import InputError
from prmflow.core.progress import beat
from prmflow.core.steps import split_after
from prmflow.core.tree import Tree
from prmflow.inference.prefixes import Tokens, trie_size
from prmflow.reward.encoder import Encoder
from prmflow.reward.packing import Bundle, Mark, pack
from prmflow.training.losses import Loss, categorical
from prmflow.training.objective import Objective, Term, get_objective
from prmflow.training.terms import nothing_to_learn, tree_terms

Marked = tuple[Tokens, list[Mark]]


@dataclass
class Examples:
    """A training set. The marks of loss term t are numbered from `t * arity`, and are all in one bundle."""

    loss: Loss
    arity: int = 1
    branching: bool = False
    """Whether a row may hold a whole trie, and not only one path."""
    problems: list[list[Bundle]] = field(default_factory=list)
    problem_ids: list[str] = field(default_factory=list)
    """One for each of `problems`."""
    targets: "array[float]" = field(default_factory=lambda: array("f"))
    weights: "array[float]" = field(default_factory=lambda: array("f"))
    counts: Counter[str] = field(default_factory=Counter)
    """What was kept, and what was left out for which reason."""

    def add_term(self, target: float, weight: float) -> int:
        """Adds a loss term, and returns the number of its first mark."""
        self.targets.append(target)
        self.weights.append(weight)
        return (len(self.targets) - 1) * self.arity

    def add_problem(self, problem_id: str, bundles: list[Bundle]) -> None:
        if bundles:
            self.problems.append(bundles)
            self.problem_ids.append(problem_id)
        self.counts.update(problems=int(bool(bundles)), tokens_per_epoch=sum(len(r) for rows in bundles for r in rows))


def build_examples(trees: Iterable[Tree], encoder: Encoder, params: Train, branching: bool) -> Examples:
    objective = get_objective(params)
    examples = Examples(objective.loss, objective.steps_per_term, branching)
    counts = examples.counts
    for tree in trees:
        beat()
        groups = []
        for _, terms in groupby(tree_terms(tree, objective, params, counts), key=lambda term: term.nodes[0][:-1]):
            marked = [
                _mark(term, tree.problem.question, encoder, objective, params.max_length, examples) for term in terms
            ]
            counts[objective.unit] += sum(map(bool, marked))
            groups.append([path for paths in marked for path in paths])
        if examples.arity == 1:
            rows = pack((path for group in groups for path in group), params.micro_batch_tokens, branching)
            examples.add_problem(tree.problem.id, [[row] for row in rows])
        else:
            examples.add_problem(tree.problem.id, _bundle_siblings(groups, params.micro_batch_tokens, branching))

    counts.update(labels_past_max_length=0, labels_hidden=0)
    if not examples.targets:
        raise nothing_to_learn(objective, params, counts)
    return examples


def sft_examples(trees: Iterable[Tree], encoder: Encoder, params: Train, branching: bool) -> Examples:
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
    term: Term, question: str, encoder: Encoder, objective: Objective, max_length: int, examples: Examples
) -> list[Marked]:
    paths = [path for node in term.nodes if (path := encoder.up_to_last_step(question, node))]
    if len(paths) < len(term.nodes) or max(map(len, paths)) > max_length:
        examples.counts["labels_hidden" if len(paths) < len(term.nodes) else "labels_past_max_length"] += 1
        return []
    if objective.on_whole_solutions:
        # Every token of the solution learns its outcome, and together they weigh as one label.
        positions = range(len(encoder.question(question)), len(paths[0]))
        weight = term.weight / len(positions)
        return [(paths[0], [(position, examples.add_term(term.target, weight)) for position in positions])]
    first = examples.add_term(term.target, term.weight)
    return [(path, [(len(path) - 1, number)]) for number, path in enumerate(paths, start=first)]


def _bundle_siblings(groups: Sequence[list[Marked]], capacity: int, branching: bool) -> list[Bundle]:
    """Packs siblings into one bundle, even past `capacity`, since a pairwise loss needs both in one pass."""
    bundles: list[list[Marked]] = []
    for group in sorted(filter(None, groups), key=lambda group: group[0][0]):
        if bundles and branching and trie_size(tokens for tokens, _ in (*bundles[-1], *group)) <= capacity:
            bundles[-1] += group
        else:
            bundles.append(list(group))
    return [pack(paths, sys.maxsize, branching) for paths in bundles]
