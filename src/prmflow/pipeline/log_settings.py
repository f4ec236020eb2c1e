"""The parameters that `prmflow init` reads off a team's logs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from prmflow.config.document import Document
from prmflow.config.preparation import Prepare
from prmflow.core.context import own_text
from prmflow.core.errors import InputError
from prmflow.core.splitter import Splitter
from prmflow.core.tree import Tree
from prmflow.data.formats import DEFAULTS, FIRST_ROWS, PROBLEMS, detect, read_records
from prmflow.data.leftovers import Leftovers
from prmflow.data.sources import read_file


def are_logs(files: Sequence[Path], params: Prepare = DEFAULTS) -> bool:
    with suppress(InputError):  # Reading the file for the workspace reports that.
        return bool(files) and all(detect(read_file(file, params), params)[0].holds == "logs" for file in files)
    return False


def suit_to_logs(document: Document, files: Sequence[Path], reading: Prepare = DEFAULTS) -> None:
    """Sets how responses are cut into steps, and what the gate judges by. `reading` has the user's own settings."""
    params = reading.model_copy(update={"prefer_outcomes": document["prepare"].get("prefer_outcomes", False)})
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
            kind, rows = detect(islice(read_file(file, params), FIRST_ROWS), params)
            if kind is not PROBLEMS:
                trees += (tree for tree, _ in read_records(kind, rows, Leftovers(), params, splitter))
    return trees


def _has_paragraphs(logs: Sequence[Tree]) -> bool:
    """Whether at least half of the logs that have line breaks have blank lines or fenced blocks."""
    texts = [[own_text(step) for log in tree.logs for step in log.steps] for tree in logs]
    broken = [steps for steps in texts if any("\n" in step for step in steps)]
    return 2 * sum(any(re.search(r"\n[ \t]*\n|```", step) for step in steps) for steps in broken) >= len(broken)
