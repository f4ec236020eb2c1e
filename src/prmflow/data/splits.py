"""Train, validation and test. A problem's split depends on that problem alone, so adding data never moves one."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from prmflow.config.preparation import Prepare
from prmflow.core.errors import InputError
from prmflow.core.problem import SPLITS, Problem
from prmflow.core.progress import counted
from prmflow.core.tree import Tree
from prmflow.data.collection import Collection
from prmflow.data.labels.precedence import with_outcome_labels
from prmflow.data.labels.solutions import merged
from prmflow.data.near_duplicates import without_near_duplicates
from prmflow.data.reviews import add_reviews

MIN_PROBLEMS = {"train": 1, "validation": 2, "test": 1}
"""Validation is split again, into a part that calibrates a model and a part that decides its promotion."""


@dataclass(frozen=True)
class Splits:
    problems: dict[str, list[Problem]]
    labelled: dict[str, list[Tree]]
    """One tree per question in train. Elsewhere one per record, since each record is evaluated on its own."""
    left_out: dict[str, int]


class _Pool:
    """The user's own problems, or those of imported labels, by split. Indexing applies the split's limit."""

    def __init__(self, problems: Iterable[Problem], split_of: Callable[[Problem], str], params: Prepare) -> None:
        self._params = params
        self._all: dict[str, list[Problem]] = {name: [] for name in SPLITS}
        self._kept: dict[str, list[Problem]] = {}
        self.near_duplicates = self.in_held_out_sets = 0
        for problem in _by_id(problems):
            self._all[split_of(problem)].append(problem)
        self.total = sum(map(len, self._all.values()))

    def __getitem__(self, split: str) -> list[Problem]:
        return self._kept.get(split, self._all[split][: getattr(self._params.limit, split)])

    def limit_steps(self, trees: Iterable[Tree], most: int) -> None:
        """Caps each source's training steps, since the largest would otherwise use up the training time."""
        steps, self._kept["train"] = Counter[str](), []
        for tree in sorted(merged(_trees_of(trees, self._all["train"])), key=lambda tree: tree.problem.id):
            if steps[tree.source] < most:
                steps[tree.source] += len(tree.labels)
                self._kept["train"].append(tree.problem)

    def drop_near_duplicates(self, split: str, of: Sequence[Problem]) -> None:
        distinct = without_near_duplicates(self._all[split], of, self._params.near_duplicate)
        self.near_duplicates += len(self._all[split]) - len(distinct)
        self._all[split] = distinct

    def keep_only(self, split: str, problems: list[Problem]) -> None:
        """Counts the problems that it drops as belonging to an extra held-out set."""
        self.in_held_out_sets += len(self._all[split]) - len(problems)
        self._all[split] = problems

    def unlimited(self, split: str) -> list[Problem]:
        return self._all[split]

    def left_out(self, prefix: str) -> dict[str, int]:
        over_limit = self.total - self.near_duplicates - self.in_held_out_sets - sum(len(self[name]) for name in SPLITS)
        counts = {
            "near_duplicates": self.near_duplicates,
            "in_held_out_sets": self.in_held_out_sets,
            "over_limit": over_limit,
        }
        return {prefix + name: count for name, count in counts.items()}


def split(collection: Collection, params: Prepare) -> Splits:
    def split_of(problem: Problem) -> str:
        return "test" if problem.id in collection.test_ids else _split_of(problem, params)

    # A problem with no answer cannot be evaluated on.
    own = _Pool(collection.problems, lambda problem: split_of(problem) if problem.answer else "train", params)
    imported = _Pool((tree.problem for tree in collection.labelled), split_of, params)
    problems: dict[str, list[Problem]] = {"extra": []}
    labelled: dict[str, list[Tree]] = {"extra": []}
    extra: list[Problem] = []
    for each in collection.held_out.values():
        with_labels = _by_id(tree.problem for tree in each.labelled)
        problems["extra"] += _by_id(each.problems)[: params.limit.extra]
        labelled["extra"] += _trees_of(each.labelled, with_labels[: params.limit.extra])
        # All of the set counts, also past its limit: the model may be evaluated on the whole file later.
        extra += [*each.problems, *with_labels]
    extra_ids = {problem.id for problem in extra}
    for pool in (own, imported):
        pool.keep_only("test", [problem for problem in pool.unlimited("test") if problem.id not in extra_ids])
    tested = [*own["test"], *imported["test"], *extra]

    # Validation calibrates and promotes the model, so it must not overlap the sets that evaluate it afterwards.
    own.keep_only("validation", without_near_duplicates(own.unlimited("validation"), extra, params.near_duplicate))
    # Imported validation labels set the first-error threshold, which must not be tuned on what it is tested on.
    imported.drop_near_duplicates("validation", of=tested)
    for pool in (own, imported):
        pool.drop_near_duplicates("train", of=[*tested, *own["validation"], *imported["validation"]])
    if params.limit.steps_per_source:
        imported.limit_steps(collection.labelled, params.limit.steps_per_source)
    _require_enough(own, imported, len(collection.test_ids))

    problems = {name: own[name] for name in SPLITS} | problems
    labelled = {name: _trees_of(collection.labelled, imported[name]) for name in SPLITS} | labelled
    labelled["train"] = [with_outcome_labels(tree) for tree in merged(labelled["train"])]
    left_out = own.left_out("") | imported.left_out("imported_")
    if collection.reviews:
        left_out["reviews_like_held_out"] = add_reviews(collection.reviews, problems, labelled, params.near_duplicate)
    return Splits(problems, labelled, left_out)


def _require_enough(own: _Pool, imported: _Pool, own_test_split: int) -> None:
    """Raises if a split is too small. Imported step labels can replace problems in training and validation."""
    if imported["train"] and len(imported["validation"]) >= MIN_PROBLEMS["validation"]:
        return
    pool = own if own.total else imported
    for name, minimum in MIN_PROBLEMS.items():
        if len(pool[name]) < minimum and not (name == "train" and imported["train"]):
            remedy = f"raise prepare.{name}_share or prepare.limit.{name}"
            if name == "train":
                remedy = f"lower the held-out shares ({pool.near_duplicates} nearly repeated a held-out problem)"
            if name != "test" and own_test_split:
                remedy += f". The `split` column or the file's name makes {counted(own_test_split, 'test problems')}"
            raise InputError(
                f"The {name} split has {len(pool[name])} of the {counted(pool.total, 'problems')}, and needs at least "
                f"{minimum}. Problems that differ only in their numbers stay together. Add problems with answers or "
                f"step labels, or {remedy}."
            )


def _by_id(problems: Iterable[Problem]) -> list[Problem]:
    """Without repeats, and sorted by id. Ids are hashes, so the first n are a fair sample."""
    return [problem for _, problem in sorted({problem.id: problem for problem in problems}.items())]


def _trees_of(trees: Iterable[Tree], problems: Iterable[Problem]) -> list[Tree]:
    ids = {problem.id for problem in problems}
    return [tree for tree in trees if tree.problem.id in ids]


def _split_of(problem: Problem, params: Prepare) -> str:
    place = problem.place("split")
    # The two shares grow from opposite ends, so changing one leaves the other split as it is.
    if place < params.validation_share:
        return "validation"
    return "test" if place >= 1 - params.test_share else "train"
