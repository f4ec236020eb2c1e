"""Writing labelled solutions in the formats that other tools read."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from prmflow.core.files import Record, atomic_write, digest
from prmflow.core.steps import strip_blank_lines
from prmflow.data.labels.shepherd import TAG
from prmflow.data.labels.solutions import LabelledSolution


def write_trl(solution: LabelledSolution, neutral: str) -> Record:
    verdicts = solution.verdicts(neutral)
    steps = [strip_blank_lines(step) for step in solution.steps[: len(verdicts)]]
    return {"prompt": solution.problem.question, "completions": steps, "labels": verdicts}


def write_shepherd(solution: LabelledSolution, neutral: str) -> Record:
    verdicts = solution.verdicts(neutral)

    def text(tags: list[str]) -> str:
        pairs = enumerate(zip(solution.steps, tags, strict=False), start=1)
        return (
            solution.problem.question + " " + "\n".join(f"Step {n}: {step.strip()} {tag}" for n, (step, tag) in pairs)
        )

    signs = ["+" if right else "-" for right in verdicts]
    return {"input": text([TAG] * len(signs)), "label": text(signs), "task": solution.problem.extra.get("task", "")}


def write_processbench(solution: LabelledSolution, neutral: str) -> Record:
    problem, rollout = solution.problem, solution.rollout
    is_case = any(label and label.source == "processbench" for label in solution.labels)
    return {
        "id": (is_case and problem.extra.get("id")) or digest(problem.question, solution.steps),
        "generator": rollout.policy if rollout else "unknown",
        "problem": problem.question,
        "steps": [step.strip("\n") for step in solution.steps],
        "final_answer_correct": rollout.correct if rollout else None,
        "label": solution.first_error(neutral),
    }


WRITERS: dict[str, Callable[[LabelledSolution, str], Record]] = {
    "trl": write_trl,
    "math-shepherd": write_shepherd,
    "processbench": write_processbench,
}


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
