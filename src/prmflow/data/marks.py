"""The split that the data itself gives a row: in a column, or in the name of its file, folder, sheet or Hub split."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from prmflow.core.errors import InputError
from prmflow.core.problem import SPLITS, Problem
from prmflow.core.progress import counted, note
from prmflow.data.cells import unpacked
from prmflow.data.rows import Row, normalize_name

HELD_OUT = ("validation", "test")
COLUMNS = ("split", "split_name", "data_split", "dataset_split")
NESTED_IN = ("metadata", "extra_info")
WORDS = {
    "train": "train|training|trainval",
    "validation": "val|valid|validation|dev|trainval",
    "test": "test|testing|(?<!human_)eval|evaluation|held_?out|hold_?out",
}
LISTED = 10


@lru_cache(maxsize=4096)
def splits_named(name: str) -> frozenset[str]:
    """Only whole words count: `gsm8k_Test-00001` and `devset` name a split, and `latest` and `devices` do not."""
    words = normalize_name(name)
    return frozenset(
        split
        for split, spellings in WORDS.items()
        if re.search(rf"(?<![^\W\d_])(?:{spellings})(?:set|data|split|mini)?(?![^\W\d_])", words)
    )


def strictest(splits: Iterable[str | None]) -> str | None:
    """Test before validation, and that before train."""
    return max(filter(None, splits), key=SPLITS.index, default=None)


@dataclass
class Marks:
    splits: dict[str, str] = field(default_factory=dict)
    """By a problem's id. Train only tells that the data has an opinion: the shares are drawn from those rows too."""
    causes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many rows each name or value put into each held-out split."""
    unknown: Counter[str] = field(default_factory=Counter)
    ambiguous: str = ""
    """The first row that only a name such as `train_test` speaks for."""

    def read(self, row: Row, problem: Problem) -> str | None:
        """The split that the row is marked with. prmflow's own trees keep their columns in the problem."""
        values = dict.fromkeys([*_values(row.fields), *_values(problem.extra)])
        self.unknown.update(value for value in values if not splits_named(value))
        clear, mixed = dict[str | None, str](), ""
        for kind, text in (*(("name", name) for name in row.names), *(("split", value) for value in values)):
            if "train" in (named := splits_named(text)) and len(named) > 1:
                mixed = f"{row.where}: the {kind} {text!r:.60}"
            elif named:
                clear[strictest(named)] = f"the {kind} {text!r:.60}"
        if (split := strictest(clear)) is None:
            self.ambiguous = self.ambiguous or mixed
        elif split in HELD_OUT:
            self.causes[clear[split], split] += 1
        return split

    def add(self, problem: Problem, splits: Iterable[str | None]) -> None:
        if split := strictest([*splits, self.splits.get(problem.id)]):
            self.splits[problem.id] = split

    def held_out(self, problem: Problem) -> str | None:
        return split if (split := self.splits.get(problem.id)) in HELD_OUT else None

    def require_clear(self) -> None:
        if self.ambiguous:
            raise InputError(
                f"{self.ambiguous} names both training and held-out data. Rename it so that it names one split or "
                "none, or give each row a `split` of train, validation or test."
            )

    def report(self) -> None:
        for (cause, split), rows in self.causes.most_common(LISTED):
            note(f"Held out for {split} by {cause}: {counted(rows, 'rows')}.")
        if len(self.causes) > LISTED:
            note(f"{len(self.causes) - LISTED} more names hold out rows. `prmflow data show --json` marks each row.")
        if self.unknown:
            note(
                f"warning: these values of `split` name no split: {list(self.unknown)!s:.200}. Their "
                f"{counted(self.unknown.total(), 'rows')} may be trained on. Only validation and test hold rows out."
            )


def _values(fields: dict[str, object]) -> Iterable[str]:
    for name, cell in fields.items():
        if (column := normalize_name(name)) in NESTED_IN and isinstance(inner := unpacked(cell), dict):
            yield from _values(inner)
        elif column in COLUMNS and cell is not None and cell == cell and (text := str(cell).strip()):
            yield text
