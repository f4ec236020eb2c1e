"""Writing labelled solutions in the formats that other tools read."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from prmflow.core.files import Record, atomic_write, digest
from prmflow.core.labels import LabelledSolution
from prmflow.core.steps import context_in, own_text, strip_blank_lines, without_mark
from prmflow.core.tree import step_id
from prmflow.data.step_labels import SHEPHERD_TAG


def write_trl(solution: LabelledSolution, neutral: str) -> Record:
    shown = _as_shown(solution)
    verdicts = shown.verdicts(neutral)
    steps = [strip_blank_lines(step) for step in shown.steps[: len(verdicts)]]
    row = {"prompt": shown.problem.question, "completions": steps, "labels": verdicts}
    return row | _label_columns(solution, len(steps))


def write_shepherd(solution: LabelledSolution, neutral: str) -> Record:
    shown = _as_shown(solution)

    def text(tags: list[str]) -> str:
        pairs = enumerate(zip(shown.steps, tags, strict=False), start=1)
        return shown.problem.question + " " + "\n".join(f"Step {n}: {step.strip()} {tag}" for n, (step, tag) in pairs)

    signs = ["+" if right else "-" for right in shown.verdicts(neutral)]
    row = {"input": text([SHEPHERD_TAG] * len(signs)), "label": text(signs)}
    return row | {"task": shown.problem.extra.get("task", "")} | _label_columns(solution, len(signs))


def write_processbench(solution: LabelledSolution, neutral: str) -> Record:
    shown = _as_shown(solution)
    problem, rollout, first_error = shown.problem, shown.rollout, shown.first_error(neutral)
    is_case = any(label and label.source == "processbench" for label in shown.labels)
    # With no error before them, this format would call a log's last, unlabelled steps correct.
    steps = shown.steps[: len(shown.labels)] if solution.is_log and first_error < 0 else shown.steps
    return {
        "id": (is_case and problem.extra.get("id")) or digest(problem.question, shown.steps),
        "generator": rollout.policy if rollout else "unknown",
        "problem": problem.question,
        "steps": [step.strip("\n") for step in steps],
        "final_answer_correct": rollout.correct if rollout else None,
        "label": first_error,
    } | _label_columns(solution, len(steps))


WRITERS: dict[str, Callable[[LabelledSolution, str], Record]] = {
    "trl": write_trl,
    "math-shepherd": write_shepherd,
    "processbench": write_processbench,
}


def export_rows(solutions: Sequence[LabelledSolution], to: str, neutral: str) -> list[Record]:
    """Where TRL's rows hide how prmflow cut their text, all get `parts`, so that a corrected row finds its steps."""
    rows = [WRITERS[to](solution, neutral) for solution in solutions]
    if to != "trl":
        return rows
    parts = list(map(_parts, solutions))
    if any(len(lengths) > 2 or lengths[0] for own in parts for lengths in own):
        return [row | {"parts": own} for row, own in zip(rows, parts, strict=True)]
    return rows


def write_labels(path: Path, records: Iterable[Record]) -> int:
    """Parquet or a JSON array if the name says so, and JSON Lines otherwise. Returns the number of rows."""
    rows = list(records)
    with atomic_write(path) as draft:
        if path.suffix == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), draft)
        else:
            lines = [json.dumps(row) for row in rows]
            text = "[\n" + ",\n".join(lines) + "\n]" if path.suffix == ".json" else "\n".join(lines)
            draft.write_text(text + "\n", encoding="utf-8")
    return len(rows)


def _ends(solution: LabelledSolution) -> list[int]:
    """The depth at which each written step ends.

    These formats label every step, so an unlabelled step of a log is joined to the next labelled one.
    """
    unlabelled = {depth for depth, label in enumerate(solution.labels, start=1) if label is None and solution.is_log}
    return [depth for depth in range(1, len(solution.steps) + 1) if depth not in unlabelled]


def _groups(solution: LabelledSolution) -> list[Sequence[str]]:
    return [solution.steps[start:end] for start, end in pairwise([0, *_ends(solution)])]


def _as_shown(solution: LabelledSolution) -> LabelledSolution:
    """With its steps joined, and with any context as plain text."""
    steps = (group[0] if len(group) == 1 else "\n".join(map(strip_blank_lines, group)) for group in _groups(solution))
    return replace(
        solution,
        problem=replace(solution.problem, question=without_mark(solution.problem.question)),
        steps=tuple(map(without_mark, steps)),
        labels=[label for label in solution.labels if label or not solution.is_log],
    )


def _label_columns(solution: LabelledSolution, steps: int) -> Record:
    """An entry for each of the first written steps. One with no label has only its id."""
    ends = _ends(solution)[:steps]
    labels = [solution.labels[end - 1] if end <= len(solution.labels) else None for end in ends]
    return {
        "step_ids": [step_id(solution.problem, solution.steps[:end]) for end in ends],
        "values": [float(label.value) if label else None for label in labels],
        "visits": [label.visits if label else None for label in labels],
        "sources": [label.source if label else None for label in labels],
    }


def _parts(solution: LabelledSolution) -> list[list[int]]:
    """For the prompt and each completion: the lengths of the context and the own text of each step in it."""
    labelled = _groups(replace(solution, steps=solution.steps[: len(solution.labels)]))
    texts = [[solution.problem.question], *([strip_blank_lines(step) for step in group] for group in labelled)]
    return [[len(part) for text in group for part in (context_in(text), own_text(text))] for group in texts]
