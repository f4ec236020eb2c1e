"""The two formats with a list of steps per row: TRL's stepwise supervision, and ProcessBench (Zheng et al., 2024)."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.tree import LOG, REVIEW, Tree
from prmflow.data.labels.solutions import chain, whole_solution
from prmflow.data.rows import UnusableRowError, other_columns


class TrlRow(BaseModel):
    prompt: str
    completions: list[str]
    labels: list[Annotated[float, Field(ge=0, le=1)] | None]
    """True and false, or soft labels, which stay soft. A step with null has no label."""
    source: Any = None


class ProcessBenchRow(BaseModel):
    problem: str
    steps: list[str]
    label: int
    id: str | int | None = None
    generator: str | None = None
    final_answer_correct: bool | None = None


def read_trl(fields: Record) -> Tree:
    row = TrlRow.model_validate(fields)
    if len(row.labels) != len(row.completions):
        raise UnusableRowError(f"{len(row.labels)} labels for {len(row.completions)} steps")
    problem = Problem(row.prompt.strip(), "", _slice_columns(fields))
    tree = chain(problem, row.completions, row.labels, REVIEW if row.source == REVIEW else "trl")
    if tree.labels and (None in row.labels or row.source == REVIEW):
        tree.add([whole_solution(row.completions, LOG)])
    return tree


def read_processbench(fields: Record) -> Tree:
    row = ProcessBenchRow.model_validate(fields)
    if not -1 <= row.label < len(row.steps):
        raise UnusableRowError(f"the label {row.label}, which is neither -1 nor one of {len(row.steps)} steps from 0")
    values = [1.0] * len(row.steps) if row.label < 0 else [1.0] * row.label + [0.0]
    tree = chain(
        Problem(row.problem.strip(), "", _slice_columns(fields) | {"id": row.id}), row.steps, values, "processbench"
    )
    tree.add([whole_solution(row.steps, row.generator or "unknown", row.final_answer_correct)])
    return tree


def _slice_columns(fields: Record) -> Record:
    """These formats have always been split by the question alone, and a `group` would move their problems."""
    return {name: cell for name, cell in other_columns(fields).items() if name != "group"}
