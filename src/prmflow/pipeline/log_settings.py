"""The parameters that `prmflow init` reads off a team's logs."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from prmflow.config.document import Document
from prmflow.config.preparation import Prepare
from prmflow.core.context import own_text
from prmflow.core.errors import InputError
from prmflow.core.tree import Tree
from prmflow.data.labels.formats import DEFAULTS, FIRST_ROWS, LOGS, format_of, read_labels
from prmflow.data.sources import read_file
from prmflow.domains.splitter import Splitter


def are_logs(files: Sequence[Path], params: Prepare = DEFAULTS) -> bool:
    with suppress(InputError):  # Reading the file for the workspace reports that.
        kinds = [format_of(islice(read_file(file, params), FIRST_ROWS), params)[0] for file in files]
        return bool(kinds) and all(kind and kind.name == LOGS.name for kind in kinds)
    return False


def suit_to_logs(document: Document, files: Sequence[Path]) -> None:
    """Sets how responses are cut into steps, and what the gate judges by."""
    params = Prepare(**document["prepare"])
    by_line, by_paragraph = (_first_logs(files, params, Splitter(steps)) for steps in ("line", "paragraph"))
    # A list of labels fits only the rule that it was made with.
    if len(by_line) > len(by_paragraph) or (len(by_line) == len(by_paragraph) and not _has_paragraphs(by_paragraph)):
        document["policy"]["steps"] = "line"
    logs = max(by_line, by_paragraph, key=len)
    with_outcome = sum(any(log.correct is not None for log in tree.logs) for tree in logs)
    if 2 * sum(bool(tree.labels) for tree in logs) < with_outcome:
        document["registry"]["metric"] = "outcome_auc"


def _first_logs(files: Sequence[Path], params: Prepare, splitter: Splitter) -> list[Tree]:
    trees = list[Tree]()
    for file in files:
        with suppress(InputError):
            kind, rows = format_of(islice(read_file(file), FIRST_ROWS), params, splitter)
            trees += read_labels(rows, kind, []) if kind else []
    return trees


def _has_paragraphs(logs: Sequence[Tree]) -> bool:
    """Whether at least half of the logs that have line breaks have blank lines."""
    texts = [[own_text(step) for log in tree.logs for step in log.steps] for tree in logs]
    broken = [steps for steps in texts if any("\n" in step for step in steps)]
    return 2 * sum(any("\n\n" in step for step in steps) for steps in broken) >= len(broken)
