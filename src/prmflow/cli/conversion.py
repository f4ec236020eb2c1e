"""`prmflow data convert`."""

from collections import Counter
from pathlib import Path

from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.core.tree import TEACHER_OUTCOME
from prmflow.data.labels.formats import format_of, read_labels, require_format
from prmflow.data.labels.solutions import solutions_of
from prmflow.data.labels.writers import WRITERS, write_labels
from prmflow.data.sources import read_file


def convert(source: Path, target: Path, to: str, neutral: str) -> None:
    if to not in WRITERS:
        raise InputError(f"prmflow does not write {to!r}. Give --to one of: {', '.join(WRITERS)}.")
    if neutral not in ("positive", "negative"):
        raise InputError(f"--neutral is positive or negative, and got {neutral!r}.")
    if target.suffix not in (".jsonl", ".json", ".parquet") or target.is_dir():
        raise InputError(
            f"{target} cannot hold the result. The name of that file must end in .jsonl, .json or .parquet."
        )
    if target.resolve() == source.resolve():
        raise InputError(f"{target} is the file to be read. Name a new file for the result.")
    kind, rows = format_of(read_file(source))
    kind = kind or require_format(next(rows, None), source)
    skipped: list[dict[str, str]] = []
    trees = list(read_labels(rows, kind, skipped))
    report_skipped(skipped)
    if not trees:
        raise InputError(f"{source} looks like {kind.name}, and has no usable label. Give a file that has some.")
    if any(label.source == TEACHER_OUTCOME for tree in trees for label in tree.labels):
        raise InputError(
            f"{source} holds a teacher's verdicts on whole solutions, and {to} must say which step is wrong. Annotate "
            "with annotate.teacher.labels set to step."
        )
    count = write_labels(target, (WRITERS[to](each, neutral) for tree in trees for each in solutions_of(tree)))
    labels = sum(len(tree.labels) for tree in trees)
    print(f"Read {labels} labels as {kind.name}, and wrote {count} solutions to {target} as {to}.")


def report_skipped(skipped: list[dict[str, str]]) -> None:
    first_places = {row["reason"]: row["where"] for row in reversed(skipped)}
    for reason, count in Counter(row["reason"] for row in skipped).most_common():
        note(f"Left out {count} {'row' if count == 1 else 'rows'} with {reason}, first at {first_places[reason]}.")
