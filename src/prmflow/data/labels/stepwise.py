"""The two formats with a list of steps per row: TRL's stepwise supervision, and ProcessBench (Zheng et al., 2024)."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt

from prmflow.core.context import with_context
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
    parts: list[list[NonNegativeInt]] | None = None
    """In prmflow's exports of logs: for the prompt and each completion, each step's lengths of context and text."""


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
    if row.parts:
        row = _as_it_was_cut(row, row.parts)
    problem = Problem(row.prompt.strip(), "", _slice_columns(fields))
    tree = chain(problem, row.completions, row.labels, REVIEW if row.source == REVIEW else "trl")
    if tree.labels and (None in row.labels or row.source == REVIEW):
        tree.add([whole_solution(row.completions, LOG)])
    return tree


def _as_it_was_cut(row: TrlRow, parts: list[list[int]]) -> TrlRow:
    """Restores the contexts and the unlabelled steps of an exported log, so that its steps have their ids again."""
    texts = [row.prompt, *row.completions]
    if len(parts) != len(texts):
        raise UnusableRowError("steps that are not the exported ones, which `parts` describes")
    [question], *groups = map(_steps_of, texts, parts)
    labels: list[float | None] = []
    for group, label in zip(groups, row.labels, strict=True):
        labels += [*(None for _ in group[1:]), label]
    steps = [step for group in groups for step in group]
    return TrlRow(prompt=question, completions=steps, labels=labels, source=row.source)


def _steps_of(text: str, lengths: list[int]) -> list[str]:
    steps, start = [], 0
    for context, own in zip(lengths[::2], lengths[1::2], strict=True):
        steps.append(with_context(text[start : start + context], text[start + context : start + context + own]))
        start += context + own + len("\n")
    if start - 1 != len(text):
        raise UnusableRowError("text that is not the exported one, which `parts` describes")
    return steps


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
    """Without `group`, which would change the stored trees. The collection keeps it beside them."""
    return {name: cell for name, cell in other_columns(fields).items() if name != "group"}
