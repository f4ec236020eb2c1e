"""splits.lock: the split of each question and group that a workspace has used. It holds hashes and no text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from prmflow.core.errors import InputError
from prmflow.core.files import digest, read_json, write_json
from prmflow.core.problem import SPLITS, Problem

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
