"""Rows from files and Hub data sets, each with its location and the split that the data itself gives it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from prmflow.config.data_stages import PrepareParams
from prmflow.config.hub import cause_of, pin, recorded_pins
from prmflow.core.errors import InputError
from prmflow.core.problem import SPLITS, Problem
from prmflow.core.progress import counted, note
from prmflow.data.chat.messages import role_of
from prmflow.data.records import depth_of, json_rows, open_text, unpacked, without_nulls
from prmflow.data.rows import (
    MAX_CHARACTERS,
    MAX_NESTING,
    SPLIT_NAMES,
    Row,
    list_in,
    normalize_name,
    too_deep,
    too_large,
)
from prmflow.data.tables import delimited_rows, workbook_rows

HELD_OUT = ("validation", "test")
NESTED_IN = ("metadata", "extra_info")
SPLIT_WORDS = {
    "train": "train|training|trainval",
    "validation": "val|valid|validation|dev|trainval",
    "test": "test|testing|(?<!human_)eval|evaluation|held_?out|hold_?out",
}
LISTED = 10

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
SUFFIXES = (*JSON_SUFFIXES, ".txt", *TABLE_SUFFIXES)
NOTICES, LEFT_BY_PROGRAMS = ("README", "LICENSE", "LICENCE"), ("~$", "THUMBS.DB", "DESKTOP.INI")
DEFAULTS = PrepareParams()


def problem_files(path: Path) -> list[Path]:
    """The file itself, or all that a folder holds apart from hidden files and notes."""
    _refuse_broken_link(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the path of a problem file, or of a folder of them.")
    if not path.is_dir():
        return [path]
    entries = sorted(path.rglob("*"))
    entries = [each for each in entries if not any(part.startswith(".") for part in each.relative_to(path).parts)]
    for link in filter(Path.is_symlink, entries):
        _refuse_broken_link(link)
        if link.is_dir():
            raise InputError(
                f"{link} is a link to a folder. DVC does not look into such links, so no run would notice a new file "
                f"there. Copy the folder, link each of its files, or set prepare.data to {link.resolve()}."
            )
    return [file for file in entries if file.is_file() and not _is_note(file)]


def _is_note(file: Path) -> bool:
    """`LICENSE-MIT` is one, and `license_questions.jsonl` is not."""
    name = file.name.upper()
    is_notice = name.startswith(NOTICES) and (file.stem.upper() in NOTICES or file.suffix in ("", ".txt"))
    return is_notice or file.suffix in (".md", ".dvc") or name.startswith(LEFT_BY_PROGRAMS)


def _refuse_broken_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{path} is a link to {path.readlink()}, which does not exist. Restore that, or remove the link."
        )


def read_file(path: Path, params: PrepareParams = DEFAULTS, within: Path | None = None) -> Iterator[Row]:
    """The names of the folders between `within` and the file go with its rows, as its own name does."""
    suffix = unzipped(_existing(path)).suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not of a kind that prmflow reads. Save it as one of: {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        rows = _parquet_rows(path)
    elif suffix == ".xlsx":
        rows = workbook_rows(path, params)
    else:
        rows = _text_rows(path, suffix, params)
    names = (*(path.relative_to(within).parent.parts if within else ()), unzipped(path).stem)
    return (Row(row.fields, row.where, (*names, *row.names)) for row in rows)


def read_json_objects(path: Path) -> Iterator[Row]:
    """Reads the file as JSON or JSON Lines, whatever its suffix."""
    return _text_rows(_existing(path), ".json", DEFAULTS)


def read_each_row(path: Path) -> Iterator[Row]:
    """A table by its suffix, and anything else as JSON, in which a broken line gives a row with its `fault`."""
    if unzipped(_existing(path)).suffix.lower() in TABLE_SUFFIXES:
        yield from read_file(path)
        return
    with open_text(path, None) as file:
        yield from json_rows(file, path, past_faults=True)


def read_hub(spec: str, workspace: Path | None = None) -> Iterator[Row]:
    """In a workspace, at the commit that the data set had when it was first used there."""
    import datasets

    name, _, revision = spec.partition("@")
    name, _, config = name.partition(":")
    key = f"datasets/{name}@{revision or 'main'}"
    commit = recorded_pins(workspace, key).get("commit")
    try:
        builder = datasets.load_dataset_builder(name, config or None, revision=commit or revision or None)
        builder.download_and_prepare()
        splits = builder.as_dataset()
    except Exception as error:  # It has no one type for a wrong name, a missing config and a failed download.
        raise InputError(
            f"The Hub data set {spec!r} could not be loaded{f' at its pinned commit {commit}' if commit else ''}. "
            "Check its spelling in prepare.hub, and set HF_TOKEN if it is private or gated. Cause: "
            f"{cause_of(error, 'data set')}"
        ) from error
    # A folder has no commit. Without the Hub, `datasets` loads its latest cached one, whichever was asked for.
    if builder.repo_id and pin(workspace, key, "commit", builder.hash) != builder.hash:
        raise InputError(
            f"The Hub data set {name} is pinned to commit {commit}, and without the Hub only the cached commit "
            f"{builder.hash} loads. Connect to the Hub, or to use that commit, put it after an @ in prepare.hub."
        )
    for split, rows in splits.items():
        if not splits_named(split):
            note(f"warning: {spec} has a split {split!r}, which is not validation or test, so it may be trained on.")
        for number, fields in enumerate(rows, start=1):
            yield _from_arrow(Row(fields, f"{spec}, {split} row {number}", (str(split),)))


def _text_rows(path: Path, suffix: str, params: PrepareParams) -> Iterator[Row]:
    with open_text(path, params.encoding, is_held_whole=suffix not in JSON_SUFFIXES) as file:
        is_json = suffix in JSON_SUFFIXES
        if suffix == ".txt":
            is_json = file.read(1000).lstrip().startswith(("{", "["))
            file.seek(0)
        yield from json_rows(file, path) if is_json else delimited_rows(file, path, params)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
            # As a Python float, the 32-bit 0.1 would be 0.10000000149.
            fields = [own.with_type(pyarrow.string()) if own.type == pyarrow.float32() else own for own in batch.schema]
            for row in batch.cast(pyarrow.schema(fields)).to_pylist():
                yield _from_arrow(Row(row, f"{path}, row {(number := number + 1)}"))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Export it again.") from None


def _from_arrow(row: Row) -> Row:
    if depth_of(row.fields) > MAX_NESTING:
        raise too_deep(row.where)
    if len(str(row.fields)) > MAX_CHARACTERS:
        raise too_large(row.where)
    # Step labels have nulls that mean something, such as PRM800K's for a step with no rating.
    chats = {name: without_nulls(cell) for name, cell in row.fields.items() if any(map(role_of, list_in(cell)[:1]))}
    return replace(row, fields=row.fields | chats) if chats else row


def _existing(path: Path) -> Path:
    if not path.exists() or path.is_dir():
        raise InputError(f"{path} is not a file. Check the path.")
    return path


def unzipped(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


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
        values = dict.fromkeys([*_split_values(row.fields), *_split_values(problem.extra)])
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


def _split_values(fields: dict[str, object]) -> Iterable[str]:
    for name, cell in fields.items():
        if (column := normalize_name(name)) in NESTED_IN and isinstance(inner := unpacked(cell), dict):
            yield from _split_values(inner)
        elif column in SPLIT_NAMES and cell is not None and cell == cell and (text := str(cell).strip()):
            yield text


@lru_cache(maxsize=4096)
def splits_named(name: str) -> frozenset[str]:
    """Only whole words count: `gsm8k_Test-00001` and `devset` name a split, and `latest` and `devices` do not."""
    words = normalize_name(name)
    return frozenset(
        split
        for split, spellings in SPLIT_WORDS.items()
        if re.search(rf"(?<![^\W\d_])(?:{spellings})(?:set|data|split|mini)?(?![^\W\d_])", words)
    )


def is_test_file(path: Path) -> bool:
    """`test.jsonl`, `gsm8k_test.csv` or `test-00000-of-00001.parquet`."""
    return splits_named(unzipped(path).stem) == {"test"}


def strictest(splits: Iterable[str | None]) -> str | None:
    """Test before validation, and that before train."""
    return max(filter(None, splits), key=SPLITS.index, default=None)
