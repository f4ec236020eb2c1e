"""`prmflow data show`."""

import json
from collections.abc import Sequence
from pathlib import Path

from prmflow.cli.conversion import report_skipped
from prmflow.config.document import validate
from prmflow.core.files import Record
from prmflow.core.problem import LOGGED
from prmflow.core.progress import note
from prmflow.core.tree import Tree
from prmflow.data.collection import Collection, read_sources
from prmflow.data.sources import problem_files, read_file
from prmflow.data.unused import unused_columns
from prmflow.domains.loading import get_domain
from prmflow.pipeline.workspace import Workspace, params_of

SHOWN, LISTED = 5, 50


def show(path: Path, as_json: bool, assignments: Sequence[str]) -> None:
    workspace = Workspace.find()
    document = params_of(workspace).model_dump(include={"domain", "code", "prepare"})
    domain = get_domain(params := validate(document, workspace.root if workspace else None, assignments))
    sources = [read_file(file, params.prepare) for file in problem_files(path)]
    collection = read_sources(sources, params.prepare, domain, path)

    rows = _rows(collection)
    for row in rows if as_json else rows[:SHOWN]:
        print(json.dumps(row) if as_json else _described(row))
    for skipped in collection.skipped[: None if as_json else LISTED]:
        note(f"Left out {skipped['where']}: {', '.join(filter(None, [skipped['reason'], skipped.get('answers')]))}.")
    report_skipped(collection.skipped if len(collection.skipped) > SHOWN else [])
    if unused := unused_columns(collection.problems):
        note(
            f"Columns that were not used: {', '.join(unused):.300}. Answers are named in prepare.answer_column, and "
            "logged solutions go in a column `response` or `responses`."
        )
    more = "" if as_json or len(rows) <= SHOWN else " --json prints all."
    problems = len(collection.problems) + len(collection.labelled)
    note(f"Problems: {problems}. Duplicates: {collection.duplicates}. Unusable rows: {len(collection.skipped)}.{more}")


def _rows(collection: Collection) -> list[Record]:
    """In the order of their files. A duplicate, which prepare leaves out, names the row that it repeats."""
    rows = []
    for copies in collection.copies:
        for number, (problem, where, place, _) in enumerate(copies):
            row: Record = {"question": problem.question, "answer": problem.answer, "where": where}
            row |= {"logged_solutions": len(problem.extra[LOGGED])} if LOGGED in problem.extra else {}
            rows.append((place, row | ({"duplicate_of": copies[0].where} if number else {})))
    return [row for _, row in sorted(rows, key=lambda entry: entry[0])] + list(map(_labelled_row, collection.labelled))


def _labelled_row(tree: Tree) -> Record:
    row = {"question": tree.problem.question, "answer": tree.problem.answer, "step_labels": len(tree.labels)}
    return row | {"wrong_steps": [label.node[-1] for label in tree.labels if label.value == 0]}


def _described(row: Record) -> str:
    lines = [f"{name + ':':<10} {value}".replace("\n", "\n" + " " * 11) for name, value in row.items()]
    return "\n".join(lines) + "\n"
