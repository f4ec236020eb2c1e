"""`prmflow data convert`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from prmflow.config.document import validate
from prmflow.config.presets import load_preset
from prmflow.core.errors import InputError
from prmflow.core.progress import counted, note
from prmflow.core.tree import REVIEW, TEACHER_OUTCOME, Label, Tree, step_id
from prmflow.data.formats import Format, detect_labels, read_records
from prmflow.data.labels.solutions import LabelledSolution, solutions_of
from prmflow.data.labels.writers import WRITERS, export_rows, write_labels
from prmflow.data.leftovers import Leftovers
from prmflow.data.marks import Marks
from prmflow.data.rows import Row
from prmflow.data.sources import read_file
from prmflow.domains.loading import get_domain
from prmflow.pipeline.log_settings import are_logs, suit_to_logs
from prmflow.pipeline.workspace import Workspace, params_of

JUDGE_THEM = "Set annotate.method to judge, run, and convert outputs/labels.jsonl, or rate steps with `prmflow review`."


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
            nodes = [label.node for label in tree.labels]
            nodes += [log.path[:depth] for log in tree.logs for depth in range(1, len(log.path) + 1)]
            steps = {node: step for node in nodes if (step := step_id(tree.problem, node)) in reviewed}
            if all(label.source == REVIEW for label in tree.labels) and tree.labels and placed >= set(steps.values()):
                continue
            placed.update(steps.values())
            corrected = (replace(reviewed[step], node=node) for node, step in steps.items())
            labels: list[Label] = [*(label for label in tree.labels if label.node not in steps), *corrected]
            tree = Tree(tree.problem, tree.rollouts, labels)
        solutions += solutions_of(tree)
    return solutions


def report_skipped(skipped: list[dict[str, str]]) -> None:
    first_places = {row["reason"]: row["where"] for row in reversed(skipped)}
    for reason, count in Counter(row["reason"] for row in skipped).most_common():
        note(f"Left out {count} {'row' if count == 1 else 'rows'} with {reason}, first at {first_places[reason]}.")
