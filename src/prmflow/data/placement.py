"""Each question's split: the one that it was given before, or else its mark's, its group's, or its hash's."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.files import digest, read_json, write_json
from prmflow.core.problem import LOGGED, SPLITS, TASK, Problem
from prmflow.core.tree import Tree
from prmflow.data.collection import Collection
from prmflow.data.sources import HELD_OUT, strictest

PROBLEM, LABELS, WORDING, GROUP = "problem", "labels", "wording", "group"
"""What a hash stands for: a question to sample, a question with labels or logs, a question's words, or a group."""

Key = tuple[str, str]
"""One of those kinds, and the problem's id, the wording or the group's name."""


def wording_of(problem: Problem) -> Key:
    return WORDING, " ".join(problem.wording)


@dataclass
class SplitsLock:
    revision: int = 1
    """It is part of each hash, so a new revision finds nothing given, and an earlier one can be returned to."""
    hashes: Mapping[str, set[str]] = field(default_factory=lambda: {split: set() for split in SPLITS})

    @classmethod
    def read(cls, file: Path, revision: int) -> Self:
        """Empty if there is no such file."""
        if not file.exists():
            return cls(revision)
        content = read_json(file)
        for split in SPLITS:
            if not (isinstance(own := content.get(split), list) and all(isinstance(each, str) for each in own)):
                raise InputError(f"{file} is damaged: `{split}` is not a list of hashes. Restore it from Git.")
        return cls(revision, {split: set(content[split]) for split in SPLITS})

    def write(self, file: Path) -> None:
        """A hash to a line, in order, so that Git shows and merges additions."""
        write_json(file, {split: sorted(self.hashes[split]) for split in SPLITS})

    def __len__(self) -> int:
        return sum(map(len, self.hashes.values()))

    def splits_of(self, key: Key) -> set[str]:
        """A wording may be in several splits, and so may a group that the data divides."""
        own = digest(self.revision, *key)
        return {split for split in SPLITS if own in self.hashes[split]}

    def add(self, key: Key, split: str) -> None:
        self.hashes[split].add(digest(self.revision, *key))


class SplitAssigner:
    """A row is left out where its question is on one side of training, and its group or its mark on the other."""

    def __init__(self, collection: Collection, params: PrepareParams, lock: SplitsLock) -> None:
        self._collection, self._params, self._marks = collection, params, collection.marks
        self._problems = {(PROBLEM, problem.id): problem for problem in collection.problems}
        self._problems |= {(LABELS, tree.problem.id): tree.problem for tree in collection.labelled}
        self.given = {key: split for key in self._problems if (split := self._given_in(lock, key))}
        self.splits = {key: split for key in self._problems if (split := self.given.get(key) or self._required(key))}
        self._group_splits: dict[str, set[str]] = {}
        self._groups = defaultdict[Key, set[str]](set)
        """The groups that bind each question."""
        self._wanted = defaultdict[Key, set[str]](set)
        """The splits that each question could get if nothing had been given."""

        members = self._members()
        self._logged_ids = {tree.problem.group for tree in collection.labelled if "group" not in tree.problem.extra}
        # By hash, so that neither the order of the rows nor the names of the files matter.
        for group in sorted(members, key=lambda group: (not lock.splits_of((GROUP, group)), digest(group))):
            self._place_group(group, members[group], lock.splits_of((GROUP, group)))
        for key, problem in self._problems.items():
            if key not in self._wanted or self._required(key):
                self._wanted[key] = {self._required(key) or _by_hash(problem, params)}
                self.splits.setdefault(key, *self._wanted[key])

    @cached_property
    def problems(self) -> list[Problem]:
        found = (self._without_collisions(problem) for problem in self._collection.problems)
        return [problem for problem in found if problem]

    @cached_property
    def labelled(self) -> list[Tree]:
        trees, group_of = self._collection.labelled, self._collection.group_of
        return [tree for tree in trees if self._admits((LABELS, tree.problem.id), group_of(tree))]

    @property
    def left_out(self) -> int:
        return len(self._collection.problems) + len(self._collection.labelled) - len(self.problems) - len(self.labelled)

    @property
    def unmoved(self) -> int:
        """How many questions keep a split that today's shares and marks would not give them."""
        return len({key[1] for key, split in self.given.items() if split not in self._wanted[key]})

    def given_to_train(self) -> list[Problem]:
        return [self._problems[key] for key, split in self.given.items() if split == "train"]

    def is_held_out(self, problem: Problem) -> bool:
        splits = [self.splits.get((kind, problem.id)) for kind in (PROBLEM, LABELS)]
        return bool(self._marks.held_out(problem)) or strictest(splits) in HELD_OUT

    def groups_of(self, key: Key) -> list[str]:
        return [group for group in self._groups.get(key, ()) if self._admits(key, group)]

    def _given_in(self, lock: SplitsLock, key: Key) -> str | None:
        """A problem takes its id from its first copy, which a new file may spell in another way."""
        copies = self._rows_of(self._problems[key]) if key[0] == PROBLEM else []
        earlier = (split for each in copies if each.id != key[1] for split in lock.splits_of((PROBLEM, each.id)))
        as_one_task = lock.splits_of((key[0], self._problems[key].question_id))
        return strictest(lock.splits_of(key)) or strictest(earlier) or strictest(as_one_task)

    def _required(self, key: Key) -> str | None:
        problem = self._problems[key]
        return self._marks.held_out(problem) or (None if self._can_judge(key) else "train")

    def _can_judge(self, key: Key) -> bool:
        return key[0] == LABELS or bool(self._problems[key].answer)

    def _rows_of(self, problem: Problem) -> list[Problem]:
        return self._collection.by_row.get(problem.id, [problem])

    def _members(self) -> dict[str, set[Key]]:
        members, collection = defaultdict[str, set[Key]](set), self._collection
        for problem in collection.problems:
            for row in self._rows_of(problem):
                members[row.group].add((PROBLEM, problem.id))
        for tree in collection.labelled:
            members[collection.group_of(tree)].add((LABELS, tree.problem.id))
        members.pop("", None)
        return members

    def _place_group(self, group: str, keys: set[Key], given: set[str]) -> None:
        # Where the data itself divides a group, as a topic between train.jsonl and test.jsonl, that stands.
        if any(self._marks.splits.get(key[1]) == "train" for key in keys):
            keys = {key for key in keys if not self._marks.held_out(self._problems[key])}
        marked = strictest(self._marks.held_out(self._problems[key]) for key in keys)
        if group in self._logged_ids and keys:
            # Such a group was not asked for, so it moves no question, and it leaves those of one wording together.
            given = given | {self.given[key] for key in keys if key in self.given}
            first = min((self._problems[key] for key in keys), key=lambda problem: problem.wording)
            by_wording = _by_hash(Problem("", "", {TASK: first.wording}), self._params)
            wanted = marked or min(given, key=SPLITS.index, default=by_wording)
        else:
            wanted = marked or _by_hash(Problem("", "", {"group": group}), self._params)
        # A new group with no new question, such as another session on an old one, has no reason to collide.
        followed = strictest(self.splits[key] for key in keys) if all(key in self.splits for key in keys) else None
        self._group_splits[group] = splits = given or {followed or wanted}
        for key in keys:
            self.splits.setdefault(key, wanted if wanted in splits else str(strictest(splits)))
            self._groups[key].add(group)
            self._wanted[key].add(wanted)

    def _admits(self, key: Key, group: str) -> bool:
        is_held_out, required = self.splits[key] in HELD_OUT, self._required(key)
        if required and (required in HELD_OUT) != is_held_out:
            return False
        if is_held_out and not self._can_judge(key):
            return False
        return group not in self._groups.get(key, ()) or is_held_out in _sides(self._group_splits[group])

    def _without_collisions(self, problem: Problem) -> Problem | None:
        rows = self._rows_of(problem)
        kept = [row for row in rows if self._admits((PROBLEM, problem.id), row.group)]
        if len(kept) == len(rows):
            return problem
        if not kept:
            return None
        first = next((row for row in kept if row.answer), problem)
        extra = {name: cell for name, cell in first.extra.items() if name != LOGGED}
        logged = [text for row in kept for text in row.extra.get(LOGGED, [])]
        return replace(problem, extra=extra | ({LOGGED: logged} if logged else {}))


def _sides(splits: Iterable[str]) -> set[bool]:
    return {split in HELD_OUT for split in splits}


def _by_hash(problem: Problem, params: PrepareParams) -> str:
    place = problem.place("split")
    # The two shares grow from opposite ends, so changing one leaves the other split as it is.
    if place < params.validation_share:
        return "validation"
    return "test" if place >= 1 - params.test_share else "train"
