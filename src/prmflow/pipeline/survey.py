"""A quick reading of a new workspace's data: what the prepare stage would find, and how long its solutions are."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr

from prmflow.config.params import Params
from prmflow.config.preparation import Limits
from prmflow.core.problem import Problem
from prmflow.core.tree import Tree
from prmflow.data.collection import Collection, collect
from prmflow.data.splits import Splits, split
from prmflow.domains.loading import get_domain

CHARACTERS_PER_TOKEN = 3.0
"""Fewer than in prose, since many tokenizers give each digit a token."""
WORDIER = 1.5
"""A policy's solution against the reference, or against the question where there is none."""


class Survey:
    def __init__(self, params: Params) -> None:
        """No answer is checked and no test is run, so a run may find a few more rows unusable."""
        domain = get_domain(params).unchecked()
        with redirect_stderr(io.StringIO()):  # Trying each file has given the warnings.
            self.collection = collect(params.prepare, domain, domain.prompt(params.policy).splitter)
        self._splits: dict[str, Splits] = {}

    def splits(self, params: Params, limits: Limits | None = None) -> Splits:
        """Raises `InputError` if there is too little data for a run."""
        prepare = params.prepare.model_copy(update={"limit": limits or params.prepare.limit})
        if (key := prepare.model_dump_json()) not in self._splits:
            with redirect_stderr(io.StringIO()):
                self._splits[key] = split(self.collection, prepare)
        return self._splits[key]

    @property
    def questions(self) -> int:
        """Those that the shares apply to."""
        own = self.collection
        problems = (*own.problems, *(tree.problem for tree in own.labelled))
        return len({each.id for each in problems if not own.marks.held_out(each)})

    def sample_tokens(self, share: float) -> float:
        """The tokens in which a policy can be expected to solve that share of the problems."""
        lengths = [len("".join(each.worked_steps).strip() or each.question) for each in self._problems()]
        return WORDIER * _quantile(lengths, share) / CHARACTERS_PER_TOKEN

    def question_tokens(self, share: float) -> float:
        return _quantile([len(each.question) for each in self._problems()], share) / CHARACTERS_PER_TOKEN

    def labelled_tokens(self, share: float) -> float:
        """The tokens that hold that share of the logs and labelled solutions, with their questions."""
        trees = (tree for each in self._collections() for tree in each.labelled)
        return _quantile(list(map(_longest_path, trees)), share) / CHARACTERS_PER_TOKEN

    def _collections(self) -> list[Collection]:
        return [self.collection, *self.collection.held_out.values()]

    def _problems(self) -> Iterator[Problem]:
        return (problem for each in self._collections() for problem in each.problems)


def questions_in(splits: Splits, name: str) -> int:
    return len({each.id for each in splits.problems[name]} | {tree.problem.id for tree in splits.labelled[name]})


def _longest_path(tree: Tree) -> int:
    paths = (*(log.path for log in tree.logs), *(label.node for label in tree.labels))
    return len(tree.problem.question) + max((sum(map(len, path)) for path in paths), default=0)


def _quantile(values: Sequence[int], share: float) -> int:
    return sorted(values)[min(int(share * len(values)), len(values) - 1)] if values else 0
