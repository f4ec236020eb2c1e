"""The commands on data files: `prmflow data show`, `prmflow data convert` and `prmflow grade`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from prmflow.config.document import load_preset, validate
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.labels import LabelledSolution, solutions_of, steps_among
from prmflow.core.problem import LOGGED
from prmflow.core.progress import Progress, clear_line, counted, note, printable
from prmflow.core.steps import context_in, own_text
from prmflow.core.tree import REVIEW, TEACHER_OUTCOME, Label, Tree, step_id
from prmflow.data.collection import Collection, read_sources, with_columns_checked
from prmflow.data.formats import Format, detect_labels, read_records
from prmflow.data.rows import Leftovers, Row
from prmflow.data.sources import HELD_OUT, Marks, problem_files, read_file, read_json_objects
from prmflow.data.writers import WRITERS, export_rows, write_labels
from prmflow.domains.code.sandbox import CORES
from prmflow.domains.domain import get_domain
from prmflow.workspace.folder import Workspace, params_of
from prmflow.workspace.sizing import are_logs, suit_to_logs

JUDGE_THEM = "Set annotate.method to judge, run, and convert outputs/labels.jsonl, or rate steps with `prmflow review`."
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
    # The names of folders count from the workspace's data folder on, if `path` is in it.
    data = params.prepare.path(params.prepare.data).resolve()
    top = next((folder for folder in path.parents if folder.resolve() == data), path)
    sources = [read_file(file, params.prepare, top) for file in files]
    splitter = domain.prompt(params.policy).splitter
    collection = read_sources(with_columns_checked(sources, params.prepare), params.prepare, domain, path, splitter)
    collection.marks.require_clear()

    rows = _rows(collection)
    for row in rows if as_json else rows[:SHOWN]:
        print(json.dumps(row) if as_json else printable(_described(row)))
    for skipped in collection.skipped[: None if as_json else LISTED]:
        note(f"Left out {skipped['where']}: {', '.join(filter(None, [skipped['reason'], skipped.get('answers')]))}.")
    report_skipped(collection.skipped if len(collection.skipped) > SHOWN else [])
    collection.marks.report()
    collection.leftovers.report()
    if with_logs := [tree for tree in collection.labelled if tree.logs]:
        note(_log_counts(with_logs, params.policy.steps))
    more = "" if as_json or len(rows) <= SHOWN else " --json prints all."
    problems = len(collection.problems) + len(collection.labelled) + len(collection.reviews)
    note(f"Problems: {problems}. Duplicates: {collection.duplicates}. Unusable rows: {len(collection.skipped)}.{more}")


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


def _described(row: Record) -> str:
    if "steps" in row:
        return _described_log(row)
    lines = [f"{name + ':':<10} {value}".replace("\n", "\n" + " " * 11) for name, value in row.items()]
    return "\n".join(lines) + "\n"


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


def _log_counts(trees: Sequence[Tree], rule: str) -> str:
    logs, labels = [log for tree in trees for log in tree.logs], [label for tree in trees for label in tree.labels]
    outcomes, steps = Counter(log.correct for log in logs), sum(len(log.steps) for log in logs)
    wrong, neutral = sum(not label.value for label in labels), sum(label.neutral for label in labels)
    return (
        f"Logs: {len(logs)}, of which {outcomes[True]} passed and {outcomes[False]} failed. Steps, cut by {rule}: "
        f"{steps}. Step labels: {len(labels)}, of which {wrong} are wrong and {neutral} neutral."
    )


def report_skipped(skipped: list[dict[str, str]]) -> None:
    first_places = {row["reason"]: row["where"] for row in reversed(skipped)}
    for reason, count in Counter(row["reason"] for row in skipped).most_common():
        note(f"Left out {count} {'row' if count == 1 else 'rows'} with {reason}, first at {first_places[reason]}.")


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
    kind, records = _records_of(source, leftovers := Leftovers())
    trees, marks = list[Tree](), Marks()
    for tree, own in records:
        trees.append(tree)
        marks.add(tree.problem, [marks.read(row, tree.problem) for row in own])
    report_skipped(leftovers.rows)
    if not trees:
        remedy = "Give a file that has some. A workspace's logs and reviews are in outputs/imported/train.jsonl."
        raise InputError(f"{source} looks like {kind.name}, and has no usable label. {remedy}")
    if any(label.source == TEACHER_OUTCOME for tree in trees for label in tree.labels):
        raise InputError(
            f"{source} holds a teacher's verdicts on whole solutions, and {to} must say which step is wrong. Annotate "
            "with annotate.teacher.labels set to step."
        )
    if not (labels := sum(len(tree.labels) for tree in trees)):
        raise InputError(f"{source} holds logs with at most an outcome, and {to} must label steps. {JUDGE_THEM}")
    solutions = [each for each in _with_reviews(trees) if each.labels]
    written = {step_id(each.problem, each.steps) for each in solutions}
    if unlabelled := sum(step_id(tree.problem, log.path) not in written for tree in trees for log in tree.logs):
        note(f"Left out {counted(unlabelled, 'logs')} with no step label.")
    exported = export_rows(solutions, to, neutral)
    if marks.causes:  # Or the new file's held-out rows would be trained on.
        splits = [marks.splits.get(each.problem.id) for each in solutions]
        exported = [row | {"split": split} for row, split in zip(exported, splits, strict=True)]
    count = write_labels(target, exported)
    print(f"Read {labels} labels as {kind.name}, and wrote {count} solutions to {target} as {to}.")


def _records_of(source: Path, leftovers: Leftovers) -> tuple[Format, Iterator[tuple[Tree, list[Row]]]]:
    """Logs are cut into steps as this workspace cuts them, or else as `prmflow init` would have them cut."""
    params = params_of(workspace := Workspace.find())
    if not workspace and are_logs([source]):
        suit_to_logs(document := load_preset("logs"), [source])
        params = validate(document)
    kind, rows = detect_labels(read_file(source, params.prepare.for_other_files()), source, params.prepare)
    domain = get_domain(params)
    return kind, read_records(kind, rows, leftovers, params.prepare, domain.prompt(params.policy).splitter, domain)


def _with_reviews(trees: Sequence[Tree]) -> list[LabelledSolution]:
    """The solutions, with each step's last review as its label. A review is a row only if no other has its steps."""
    reviews, others = list[Tree](), list[Tree]()
    for tree in trees:
        (reviews if any(label.source == REVIEW for label in tree.labels) else others).append(tree)
    reviewed = {
        step_id(tree.problem, each.node): each for tree in reviews for each in tree.labels if each.source == REVIEW
    }
    problems, placed, solutions = {tree.problem.id for tree in reviews}, set[str](), list[LabelledSolution]()
    for tree in (*others, *reviews):
        if tree.problem.id in problems:
            steps = steps_among(tree, reviewed)
            if all(label.source == REVIEW for label in tree.labels) and tree.labels and placed >= set(steps.values()):
                continue
            placed.update(steps.values())
            corrected = (replace(reviewed[step], node=node) for node, step in steps.items())
            labels: list[Label] = [*(label for label in tree.labels if label.node not in steps), *corrected]
            tree = Tree(tree.problem, tree.rollouts, labels)
        solutions += solutions_of(tree)
    return solutions


def grade(file: Path, domain_name: str | None, sandbox: str | None) -> None:
    """Reads the whole file first, so that a bad row stops it before any verdict is printed."""
    workspace = Workspace.find()
    document = params_of(workspace).model_dump(include={"domain", "code", "runtime"})
    document["domain"] = domain_name or document["domain"]
    document["runtime"] = {"sandbox": sandbox or document["runtime"]["sandbox"]}
    if not (rows := list(read_json_objects(file))):
        raise InputError(f"{file} is empty. Give one JSON object a line, with a `response` and its `gold` or `tests`.")
    domain = get_domain(validate(document, workspace.root if workspace else None))
    domain.check_machine()
    checks = list(map(domain.row_check, rows))
    right = timeouts = 0
    with Progress("grade", len(checks), "responses") as progress, ThreadPoolExecutor(CORES) as pool:
        for verdict in pool.map(lambda check: check(), checks):
            clear_line()
            print(json.dumps(verdict), flush=True)
            right += verdict["correct"]
            timeouts += bool(verdict.get("timed_out"))
            progress.advance()
    timed_out = f" On {timeouts} the grader timed out." if timeouts else ""
    note(f"grade: {right} of {len(checks)} are right.{timed_out}")
