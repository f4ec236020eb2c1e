"""The three splits, within their limits and free of each other's near-duplicates, and a summary of what they hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.labels import merged, steps_among, with_outcome_labels
from prmflow.core.problem import SPLITS, Problem, count_logged
from prmflow.core.progress import counted, listed, note
from prmflow.core.tree import REVIEW, Label, Tree, step_id
from prmflow.data.collection import Collection
from prmflow.data.near_duplicates import without_near_duplicates
from prmflow.data.placement import GROUP, LABELS, PROBLEM, SplitAssigner, SplitsLock, wording_of
from prmflow.data.sources import HELD_OUT

MIN_PROBLEMS = {"train": 1, "validation": 2, "test": 1}
"""Validation is split again, into a part that calibrates a model and a part that decides its promotion."""
NEAR_DUPLICATES, IN_HELD_OUT_SETS = "near_duplicates", "in_held_out_sets"


@dataclass(frozen=True)
class Splits:
    problems: dict[str, list[Problem]]
    labelled: dict[str, list[Tree]]
    """One tree per question in train. Elsewhere one per record, since each record is evaluated on its own."""
    left_out: dict[str, int]
    unmoved: int = 0
    """How many questions keep a split that today's shares and marks would not give them."""


def split(collection: Collection, params: PrepareParams, lock: SplitsLock | None = None) -> Splits:
    """Adds to `lock` the splits that it gives. Without one, nothing has been given before."""
    if lock is None:
        return _split(collection, params, SplitsLock())
    # What one pass adds could change the next, and a run must give the same splits with the lock that it leaves.
    while True:
        size, splits = len(lock), _split(collection, params, lock)
        if len(lock) == size:
            return splits


def _split(collection: Collection, params: PrepareParams, lock: SplitsLock) -> Splits:
    placement = SplitAssigner(collection, params, lock)
    own = _Pool(PROBLEM, placement.problems, placement, params)
    imported = _Pool(LABELS, (tree.problem for tree in placement.labelled), placement, params)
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
    reviewed = (tree.problem for tree in collection.reviews if "train" in lock.splits_of((LABELS, tree.problem.id)))
    trained = _by_id([*placement.given_to_train(), *reviewed])
    for pool in (own, imported):
        pool.keep_only("test", [each for each in pool.unlimited["test"] if each.id not in extra_ids], IN_HELD_OUT_SETS)
        pool.drop_newcomers("test", [*trained, *imported.given("validation")], lock)
    tested = [*own.ever_used("test"), *imported.ever_used("test"), *extra]

    # Validation calibrates and promotes the model, so it must not overlap the sets that evaluate it afterwards.
    own.drop_near_duplicates("validation", of=extra, cause=IN_HELD_OUT_SETS)
    # Imported validation labels set the first-error threshold, which must not be tuned on what it is tested on.
    imported.drop_near_duplicates("validation", of=tested)
    for pool in (own, imported):
        pool.drop_newcomers("validation", trained, lock)
    held_out = [*tested, *own.ever_used("validation"), *imported.ever_used("validation")]
    for pool in (own, imported):
        pool.drop_near_duplicates("train", of=held_out)
        # The lock also knows the wording of questions that have left the data.
        pool.keep_only("train", [each for each in pool.unlimited["train"] if not _was_held_out(each, lock)])
    if params.limit.steps_per_source:
        imported.limit_steps(placement.labelled, params.limit.steps_per_source)
    _require_enough(own, imported, collection, placement)

    problems = {name: own[name] for name in SPLITS} | problems
    labelled = {name: _trees_of(placement.labelled, imported[name]) for name in SPLITS} | labelled
    labelled["train"] = [with_outcome_labels(tree) for tree in merged(labelled["train"])]
    left_out = own.left_out("") | imported.left_out("imported_")
    if placement.left_out:
        left_out["split_conflicts"] = placement.left_out
    splits = Splits(problems, labelled, left_out, placement.unmoved)
    if collection.reviews:
        left_out["reviews_like_held_out"] = _add_reviews(collection.reviews, splits, placement, lock, params)
    _record(splits, extra, placement, lock)
    return splits


class _Pool:
    """The user's own problems, or those of imported labels, by split. Indexing applies the split's limit."""

    def __init__(self, kind: str, problems: Iterable[Problem], placement: SplitAssigner, params: PrepareParams) -> None:
        self.kind, self._given, self._params = kind, placement.given, params
        self.unlimited: dict[str, list[Problem]] = {name: [] for name in SPLITS}
        self._kept: dict[str, list[Problem]] = {}
        self.dropped = {NEAR_DUPLICATES: 0, IN_HELD_OUT_SETS: 0}
        for problem in _by_id(problems):
            self.unlimited[placement.splits[kind, problem.id]].append(problem)
        self.total = sum(map(len, self.unlimited.values()))

    def __getitem__(self, split: str) -> list[Problem]:
        return self._kept.get(split, self.unlimited[split][: getattr(self._params.limit, split)])

    def limit_steps(self, trees: Iterable[Tree], most: int) -> None:
        """Caps each source's training steps, since the largest would otherwise use up the training time."""
        steps, self._kept["train"] = Counter[str](), []
        for tree in sorted(merged(_trees_of(trees, self.unlimited["train"])), key=lambda tree: tree.problem.id):
            if steps[tree.source] < most:
                steps[tree.source] += max(len(tree.labels), sum(len(log.path) for log in tree.logs))
                self._kept["train"].append(tree.problem)

    def given(self, split: str) -> list[Problem]:
        return [problem for problem in self.unlimited[split] if not self._is_new(problem)]

    def ever_used(self, split: str) -> list[Problem]:
        """With those that newer problems have pushed past the limit, since a higher limit brings them back."""
        return _by_id([*self[split], *self.given(split)])

    def drop_newcomers(self, split: str, like: Sequence[Problem], lock: SplitsLock) -> None:
        """Drops new held-out problems that are like older ones, which would otherwise have to give way."""
        if not any(map(self._is_new, self[split])):
            return
        problems, limit, kept = self.unlimited[split], getattr(self._params.limit, split), list[Problem]()
        new = without_near_duplicates(list(filter(self._is_new, problems)), like, self._params.near_duplicate)
        distinct = {problem.id for problem in new if "train" not in lock.splits_of(wording_of(problem))}
        for problem in problems:
            if (limit and len(kept) >= limit) or problem.id in distinct or not self._is_new(problem):
                kept.append(problem)
        self.keep_only(split, kept)

    def _is_new(self, problem: Problem) -> bool:
        return (self.kind, problem.id) not in self._given

    def drop_near_duplicates(self, split: str, of: Sequence[Problem], cause: str = NEAR_DUPLICATES) -> None:
        self.keep_only(split, without_near_duplicates(self.unlimited[split], of, self._params.near_duplicate), cause)

    def keep_only(self, split: str, problems: list[Problem], cause: str = NEAR_DUPLICATES) -> None:
        self.dropped[cause] += len(self.unlimited[split]) - len(problems)
        self.unlimited[split] = problems

    def left_out(self, prefix: str) -> dict[str, int]:
        over_limit = sum(len(self.unlimited[name]) - len(self[name]) for name in SPLITS)
        return {prefix + cause: count for cause, count in (self.dropped | {"over_limit": over_limit}).items()}


def _record(splits: Splits, extra: Iterable[Problem], placement: SplitAssigner, lock: SplitsLock) -> None:
    """Only what is used, so that a problem past a limit is still free to go anywhere."""
    for name in SPLITS:
        used = {(PROBLEM, problem.id): problem for problem in splits.problems[name]}
        used |= {(LABELS, tree.problem.id): tree.problem for tree in splits.labelled[name]}
        for key, problem in used.items():
            for each in (key, wording_of(problem), *((GROUP, group) for group in placement.groups_of(key))):
                lock.add(each, name)
    for problem in extra:
        lock.add(wording_of(problem), "test")


def _was_held_out(problem: Problem, lock: SplitsLock) -> bool:
    return not lock.splits_of(wording_of(problem)).isdisjoint(HELD_OUT)


def _require_enough(own: _Pool, imported: _Pool, collection: Collection, placement: SplitAssigner) -> None:
    """Raises if a split is too small. Imported step labels can replace problems in training and validation."""
    if imported["train"] and len(imported["validation"]) >= MIN_PROBLEMS["validation"]:
        return
    pool = own if own.total else imported
    for name, minimum in MIN_PROBLEMS.items():
        if len(pool[name]) < minimum and not (name == "train" and imported["train"]):
            remedy = f"raise prepare.{name}_share or prepare.limit.{name}"
            if name == "train":
                repeats = pool.dropped[NEAR_DUPLICATES]
                remedy = f"lower the held-out shares ({repeats} nearly repeated a held-out problem)"
            if marked := sum(split in HELD_OUT and split != name for split in collection.marks.splits.values()):
                remedy += f". A `split` column or a file's or folder's name holds out {counted(marked, 'problems')}"
            if placement.given:
                remedy += (
                    ". Problems keep the split that splits.lock gives them, until you raise prepare.split_revision"
                )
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


def _add_reviews(
    reviews: Sequence[Tree], splits: Splits, placement: SplitAssigner, lock: SplitsLock, params: PrepareParams
) -> int:
    """Adds the reviews to `splits.labelled`, and returns how many were left out for being like a held-out problem."""
    known = {
        problem.id: (split, problem)
        for split, trees in splits.labelled.items()
        for problem in (*splits.problems[split], *(tree.problem for tree in trees))
    }
    held_out = [problem for split, problem in known.values() if split != "train"]
    families = {problem.family for problem in held_out}
    new = [tree.problem for tree in reviews if tree.problem.id not in known and tree.problem.family not in families]
    new = [problem for problem in new if not (placement.is_held_out(problem) or _was_held_out(problem, lock))]
    for problem in without_near_duplicates(new, held_out, params.near_duplicate):
        known[problem.id] = "train", problem

    by_problem = defaultdict(list)
    for tree in _latest(reviews):
        by_problem[tree.problem.id].append(tree)
    for key in filter(known.__contains__, by_problem):
        split, problem = known[key]
        own = [Tree(problem, tree.rollouts, tree.labels) for tree in by_problem[key]]
        # Training keeps what a review replaces, so that the report can count the conflicts.
        splits.labelled[split].extend(own if split == "train" else _correct(splits.labelled[split], own))
    return sum(len(own) for key, own in by_problem.items() if key not in known)


def _latest(reviews: Sequence[Tree]) -> list[Tree]:
    """A step that was reviewed twice keeps its later label."""
    seen, kept = set[str](), []
    for tree in reversed(reviews):
        own = {step_id(tree.problem, label.node): label for label in tree.labels}
        if labels := [label for step, label in own.items() if step not in seen]:
            kept.append(Tree(tree.problem, tree.rollouts, labels))
        seen.update(own)
    return kept[::-1]


def _correct(records: Sequence[Tree], reviews: Sequence[Tree]) -> list[Tree]:
    """Puts one problem's reviewed labels into the records that have their steps. Returns the reviews that are left."""
    problem = reviews[0].problem
    reviewed = {step_id(problem, label.node): label for tree in reviews for label in tree.labels}
    used = set[str]()
    for record in (each for each in records if each.problem.id == problem.id):
        steps = steps_among(record, reviewed)
        corrected: list[Label] = [replace(reviewed[step], node=node) for node, step in steps.items()]
        record.labels = [label for label in record.labels if label.node not in steps] + corrected
        used.update(steps.values())
    left = ((tree, [each for each in tree.labels if step_id(problem, each.node) not in used]) for tree in reviews)
    return [Tree(problem, tree.rollouts, labels) for tree, labels in left if labels]


@dataclass(frozen=True)
class TrainingData:
    """What the data holds for training, besides problems."""

    imported_labels: int
    neutral_labels: int
    widest_pair_gap: float
    """The most that two imported sibling labels differ by."""
    worked_solutions: int
    extra_problems: int = 0
    logs: int = 0

    @classmethod
    def of(cls, splits: Splits) -> Self:
        trees = splits.labelled["train"]
        values = [{label.value for label in siblings} for tree in trees for siblings in tree.siblings()]
        problems = (*splits.problems["train"], *(tree.problem for tree in trees))
        return cls(
            imported_labels=sum(len(tree.labels) for tree in trees),
            neutral_labels=sum(label.neutral for tree in trees for label in tree.labels),
            widest_pair_gap=max((max(each) - min(each) for each in values), default=0),
            worked_solutions=len({problem.id for problem in problems if problem.worked_solution}),
            extra_problems=len(splits.problems["extra"]),
            logs=_logs(trees),
        )


def _logs(trees: Iterable[Tree]) -> int:
    """A review has the shape of a log, and repeats a solution that is counted already."""
    others = (tree for tree in trees if _outcomes(tree) or {label.source for label in tree.labels} != {REVIEW})
    return sum(len(tree.logs) for tree in others)


def _outcomes(tree: Tree) -> int:
    return sum(log.correct is not None for log in tree.logs)


def summarise(collection: Collection, splits: Splits, data_folder: str) -> Record:
    """Prints a summary of the data, and returns the prepare stage's metrics."""
    counts = {
        "problems": {name: len(problems) for name, problems in splits.problems.items()},
        "logged_solutions": {name: count_logged(own) for name, own in splits.problems.items()},
        "imported_labels": {name: sum(len(tree.labels) for tree in trees) for name, trees in splits.labelled.items()},
        "logs": {name: _logs(trees) for name, trees in splits.labelled.items()},
        "outcomes": {name: sum(map(_outcomes, trees)) for name, trees in splits.labelled.items()},
        "left_out": {"duplicates": collection.duplicates, **splits.left_out, "unusable_rows": len(collection.skipped)},
    }
    builtin = sum(len(splits.problems[name]) for name in SPLITS) if collection.is_builtin else 0
    for title, figures in counts.items():
        if any(figures.values()):
            note(f"prepare: {title.replace('_', ' ')}: {listed(figures)}.")
    if errored := len(collection.leftovers.errored):
        counts["left_out"]["outcomes_of_errors"] = errored
    collection.leftovers.report()
    over = sum(count for name, count in splits.left_out.items() if name.endswith("over_limit"))
    if over and not collection.is_builtin:
        note(f"warning: prepare.limit leaves out {counted(over, 'problems')}, new ones too. A limit of null uses all.")
    if conflicts := splits.left_out.get("split_conflicts"):
        note(
            f"prepare: left out {counted(conflicts, 'rows')} that would be both trained on and held out, by their "
            "question, their group or their `split`."
        )
    if splits.unmoved:
        note(
            f"warning: splits.lock keeps {counted(splits.unmoved, 'questions')} in another split than the shares, "
            "marks or tasks now ask for. To split all data afresh, raise prepare.split_revision."
        )
    if builtin:
        note(f"prepare: these are prmflow's built-in problems. To use your own, put them into {data_folder}.")
    if not collection.problems and not any(counts["logs"].values()):
        note(
            "prepare: the data holds only step labels, so nothing is sampled, and the model is judged on held-out "
            "labels."
        )
    return counts | {"builtin_problems": builtin, "for_training": asdict(TrainingData.of(splits))}
