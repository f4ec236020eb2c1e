"""`prmflow data show`."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from prmflow.cli.conversion import report_skipped
from prmflow.config.document import validate
from prmflow.config.presets import load_preset
from prmflow.core.context import context_in, own_text
from prmflow.core.files import Record
from prmflow.core.problem import LOGGED
from prmflow.core.progress import note, printable
from prmflow.core.tree import Tree
from prmflow.data.collection import Collection, read_sources, with_columns_checked
from prmflow.data.marks import HELD_OUT
from prmflow.data.sources import problem_files, read_file
from prmflow.domains.loading import get_domain
from prmflow.pipeline.log_settings import are_logs, suit_to_logs
from prmflow.pipeline.workspace import Workspace, params_of

SHOWN, LISTED = 5, 50
LINE = 200


def show(path: Path, as_json: bool, assignments: Sequence[str]) -> None:
    workspace = Workspace.find()
    files = problem_files(path)
    document = params_of(workspace).model_dump(include={"domain", "code", "prepare", "policy"})
    # Shown as `prmflow init` would have them read.
    if workspace is None and are_logs(files, (reading := validate(document, None, assignments).prepare)):
        suit_to_logs(document := load_preset("logs"), files, reading)
    domain = get_domain(params := validate(document, workspace.root if workspace else None, assignments))
    data = params.prepare.path(params.prepare.data).resolve()
    sources = [read_file(file, params.prepare, _data_folder(path, data)) for file in files]
    collection = read_sources(
        with_columns_checked(sources, params.prepare),
        params.prepare,
        domain,
        path,
        domain.prompt(params.policy).splitter,
    )
    collection.marks.require_clear()

    rows = _rows(collection)
    for row in rows if as_json else rows[:SHOWN]:
        print(json.dumps(row) if as_json else printable(_described(row)))
    for skipped in collection.skipped[: None if as_json else LISTED]:
        note(f"Left out {skipped['where']}: {', '.join(filter(None, [skipped['reason'], skipped.get('answers')]))}.")
    report_skipped(collection.skipped if len(collection.skipped) > SHOWN else [])
    collection.marks.report()
    collection.leftovers.report()
    if any(tree.logs for tree in collection.labelled):
        note(_log_counts([tree for tree in collection.labelled if tree.logs], params.policy.steps))
    more = "" if as_json or len(rows) <= SHOWN else " --json prints all."
    problems = len(collection.problems) + len(collection.labelled) + len(collection.reviews)
    note(f"Problems: {problems}. Duplicates: {collection.duplicates}. Unusable rows: {len(collection.skipped)}.{more}")


def _data_folder(path: Path, data: Path) -> Path:
    """Where the names of folders begin to count: at the workspace's data folder, if `path` is in it."""
    return next((folder for folder in path.parents if folder.resolve() == data), path)


def _log_counts(trees: Sequence[Tree], rule: str) -> str:
    logs, labels = [log for tree in trees for log in tree.logs], [label for tree in trees for label in tree.labels]
    outcomes, steps = Counter(log.correct for log in logs), sum(len(log.steps) for log in logs)
    wrong, neutral = sum(not label.value for label in labels), sum(label.neutral for label in labels)
    return (
        f"Logs: {len(logs)}, of which {outcomes[True]} passed and {outcomes[False]} failed. Steps, cut by {rule}: "
        f"{steps}. Step labels: {len(labels)}, of which {wrong} are wrong and {neutral} neutral."
    )


def _rows(collection: Collection) -> list[Record]:
    """In the order of their files. A duplicate, which prepare leaves out, names the row that it repeats."""
    rows = []
    for copies in collection.copies:
        for number, (problem, where, place, mark) in enumerate(copies):
            row: Record = {"question": problem.question, "answer": problem.answer, "where": where}
            row |= {"logged_solutions": len(problem.extra[LOGGED])} if LOGGED in problem.extra else {}
            row |= {"split": mark} if mark in HELD_OUT else {}
            rows.append((place, row | ({"duplicate_of": copies[0].where} if number else {})))
    labelled = [
        row | ({"split": mark} if (mark := collection.marks.held_out(tree.problem)) else {})
        for tree in (*collection.labelled, *collection.reviews)
        for row in _labelled_rows(tree)
    ]
    return [row for _, row in sorted(rows, key=lambda entry: entry[0])] + labelled


def _labelled_rows(tree: Tree) -> list[Record]:
    row = {"question": own_text(tree.problem.question), "answer": tree.problem.answer, "step_labels": len(tree.labels)}
    row["wrong_steps"] = [own_text(label.node[-1]) for label in tree.labels if label.value == 0]
    ratings = {each.node: "neutral" if each.neutral else "right" if each.value else "wrong" for each in tree.labels}
    logs = [
        {
            "system": context_in(tree.problem.question),
            "passed": log.correct,
            "steps": list(map(own_text, log.steps)),
            "contexts": list(map(context_in, log.steps)),
            "labels": [ratings.get(log.steps[:depth]) for depth in range(1, len(log.steps) + 1)],
        }
        for log in tree.logs
    ]
    return [row | log for log in logs] or [row]


def _described_log(row: Record) -> str:
    """Each text is cut to one line, since a tool's result may fill many screens."""
    lines = [("context:", row["system"].removesuffix("User: ")), ("question:", row["question"])]
    for number, (context, step, label) in enumerate(zip(row["contexts"], row["steps"], row["labels"], strict=True)):
        lines.append(("context:", context.removesuffix("Assistant: ")))
        lines.append((f"step {number}:", f"[{label}] {step}" if label else step))
    lines.append(("outcome:", {True: "passed", False: "failed", None: "not given"}[row["passed"]]))
    lines.append(("split:", row.get("split", "")))
    return "".join(f"{name:<10} {_one_line(text)}\n" for name, text in lines if text)


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= LINE else f"{text[: LINE // 2]} ... {text[-LINE // 2 :]}"


def _described(row: Record) -> str:
    if "steps" in row:
        return _described_log(row)
    lines = [f"{name + ':':<10} {value}".replace("\n", "\n" + " " * 11) for name, value in row.items()]
    return "\n".join(lines) + "\n"
