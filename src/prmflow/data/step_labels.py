"""Reading the public formats of step labels.

They are TRL's stepwise supervision, ProcessBench (Zheng et al., 2024), PRM800K (Lightman et al., 2023; labelled by
OpenAI's labellers), Math-Shepherd (Wang et al., 2023) and the output of OpenR's OmegaPRM.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt

from prmflow.config.section import Share
from prmflow.core.files import Record
from prmflow.core.labels import labelled_path, whole_solution
from prmflow.core.problem import Problem
from prmflow.core.steps import with_context
from prmflow.core.tree import LOG, REVIEW, ROOT, Label, Node, Tree
from prmflow.data.chat.messages import read_messages, role_of
from prmflow.data.chat.solutions import messages_in
from prmflow.data.outcomes import outcome_columns
from prmflow.data.rows import UnusableRowError, other_columns

PRM800K = "prm800k"
ANSWER_HEADING = "# Answer"
UNFINISHED = {"give_up": "a labeller who gave up", "bad_problem": "a problem that the labeller called bad"}

SHEPHERD_TAG = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"
FIRST_STEP = "Step 1:"
HEADING = re.compile(r"^\s*Step \d+:")


class TrlRow(BaseModel):
    prompt: str
    completions: list[str]
    labels: list[Annotated[float, Field(ge=0, le=1)] | None]
    """True and false, or soft labels, which stay soft. A step with null has no label."""
    source: Any = None
    parts: list[list[NonNegativeInt]] | None = None
    """In prmflow's exports of logs: for the prompt and each completion, each step's lengths of context and text."""


def read_trl(fields: Record) -> Tree:
    row = TrlRow.model_validate(fields)
    if len(row.labels) != len(row.completions):
        raise UnusableRowError(f"{len(row.labels)} labels for {len(row.completions)} steps")
    if row.parts:
        row = _as_it_was_cut(row, row.parts)
    problem = Problem(row.prompt.strip(), "", _slice_columns(fields))
    tree = labelled_path(problem, row.completions, row.labels, REVIEW if row.source == REVIEW else "trl")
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


class ProcessBenchRow(BaseModel):
    problem: str
    steps: list[str]
    label: int
    id: str | int | None = None
    generator: str | None = None
    final_answer_correct: bool | None = None


def read_processbench(fields: Record) -> Tree:
    row = ProcessBenchRow.model_validate(fields)
    if not -1 <= row.label < len(row.steps):
        raise UnusableRowError(f"the label {row.label}, which is neither -1 nor one of {len(row.steps)} steps from 0")
    values = [1.0] * len(row.steps) if row.label < 0 else [1.0] * row.label + [0.0]
    problem = Problem(row.problem.strip(), "", _slice_columns(fields) | {"id": row.id})
    tree = labelled_path(problem, row.steps, values, "processbench")
    tree.add([whole_solution(row.steps, row.generator or "unknown", row.final_answer_correct)])
    return tree


def _slice_columns(fields: Record) -> Record:
    """Without `group`, which would change the stored trees. The collection keeps it beside them."""
    return {name: cell for name, cell in other_columns(fields).items() if name != "group"}


class Prm800kStep(BaseModel):
    text: str
    rating: Literal[-1, 0, 1] | None = None
    flagged: bool | None = None
    """True where the labeller was unsure."""


class TaskStep(BaseModel):
    completions: list[Prm800kStep] | None = None
    """Alternatives on one prefix, and not steps that follow each other."""
    human_completion: Prm800kStep | None = None
    chosen_completion: int | None = None


class TaskQuestion(BaseModel):
    problem: str
    ground_truth_answer: str | None = None
    ground_truth_solution: str | None = None
    pre_generated_steps: list[str] | None = None


class Labelling(BaseModel):
    steps: list[TaskStep]
    finish_reason: str | None = None


class Task(BaseModel):
    question: TaskQuestion
    label: Labelling
    is_quality_control_question: bool = False
    is_initial_screening_question: bool = False


def read_task(fields: Record) -> Tree:
    task = Task.model_validate(fields)
    if task.is_quality_control_question or task.is_initial_screening_question:
        raise UnusableRowError("a question that tested the labellers")
    if task.label.finish_reason in UNFINISHED:
        raise UnusableRowError(UNFINISHED[task.label.finish_reason])

    question, prefix, labels = task.question, ROOT, []
    written = question.pre_generated_steps or []
    for index, step in enumerate(task.label.steps):
        options = step.completions or []
        rated = [each for each in options if each.rating is not None and not each.flagged]
        labels += [_rated((*prefix, each.text), each.rating or 0) for each in rated]
        if step.chosen_completion is not None:
            prefix += (options[step.chosen_completion].text,)
        elif step.human_completion:
            prefix += (step.human_completion.text,)
            labels.append(_rated(prefix, 1))
        elif index < len(written):  # Phase 2 chooses nothing at the error.
            prefix += (written[index],)
        else:
            break
    extra = {"solution": question.ground_truth_solution} if question.ground_truth_solution else {}
    problem = Problem(question.problem.strip(), question.ground_truth_answer or "", extra)
    return Tree(problem, [whole_solution(written, PRM800K)] if written else [], dict.fromkeys(labels))


class FlatRow(BaseModel):
    """Its `error_reason` gives the label away, and is never read."""

    instruction: str
    responses: list[str]
    next_response: str
    rating: float | None = None
    is_human_response: bool = False
    is_solution: bool = False
    answer: str | None = None
    """What this step states, which is the gold answer only in a solution."""


def read_flat_row(fields: Record) -> Tree:
    row = FlatRow.model_validate(fields)
    rating = 1 if row.is_human_response else row.rating
    if rating not in (-1, 0, 1):
        raise UnusableRowError("no rating")
    problem = Problem(row.instruction.strip(), (row.answer or "") if row.is_solution else "")
    # This copy took the answer out of the step, and the answer is often all that is wrong with it.
    stated = f"\n\n{ANSWER_HEADING}\n\n{row.answer}" if row.answer and ANSWER_HEADING not in row.next_response else ""
    return Tree(problem, labels=[_rated((*row.responses, (row.next_response + stated).lstrip("\n")), int(rating))])


def _rated(node: Node, rating: int) -> Label:
    return Label(node, float(rating >= 0), 0, PRM800K, neutral=rating == 0)


class ShepherdRow(BaseModel):
    input: str
    label: str
    task: str | None = None


class ListedRow(BaseModel):
    """OpenRLHF's copy, which lists a sign or a soft label for each tag."""

    input: str
    value: list[Annotated[Share, BeforeValidator(lambda sign: {"+": 1, "-": 0}.get(str(sign), sign))]]
    task: str | None = None


def read_shepherd(fields: Record) -> Tree:
    if isinstance(fields.get("label"), list):
        return read_listed(fields | {"value": fields["label"]})
    row = ShepherdRow.model_validate(fields)
    return _tagged_tree(row, _signs(row.input, row.label))


def read_listed(fields: Record) -> Tree:
    row = ListedRow.model_validate(fields)
    offsets = [tag.start() for tag in re.finditer(SHEPHERD_TAG, row.input)]
    if len(offsets) != len(row.value):
        raise UnusableRowError(f"{len(row.value)} labels for {len(offsets)} steps")
    return _tagged_tree(row, dict(zip(offsets, row.value, strict=True)))


def has_signs_for_turns(fields: Record) -> bool:
    """RLHFlow's copy is a chat: the user gives each step, and the assistant answers + or -."""
    turns = [each for each in messages_in(fields) if isinstance(each, dict)]
    replies = [each.get("content", each.get("value")) for each in turns if role_of(each) == "assistant"]
    return bool(replies) and all(reply in ("+", "-") for reply in replies) and not outcome_columns(fields)


def read_turns(fields: Record) -> Tree:
    messages = read_messages(messages_in(fields))
    text = "".join(f"{each.text} {SHEPHERD_TAG}\n" for each in messages if each.role == "user")
    return read_listed({"input": text, "value": [each.text for each in messages if each.role == "assistant"]})


def _tagged_tree(row: ShepherdRow | ListedRow, signs: dict[int, float]) -> Tree:
    # Solutions repeat "Step 1:" far more often than questions hold it. A tag before it is part of the question.
    if (start := row.input.find(FIRST_STEP)) < 0:
        raise UnusableRowError(f"no {FIRST_STEP!r} to show where its question ends and its labelled steps begin")
    signs = {offset: sign for offset, sign in signs.items() if start < offset}
    if not signs:
        raise UnusableRowError("no labelled step")
    # A step that lost its tag joins the next one, whose label holds for both.
    starts = [start, *(offset + len(SHEPHERD_TAG) for offset in signs)]
    steps = [HEADING.sub("", row.input[begin:end]).strip() for begin, end in zip(starts, signs, strict=False)]
    problem = Problem(row.input[:start].strip(), "", {"task": row.task} if row.task else {})
    return labelled_path(problem, steps, list(signs.values()), "math-shepherd")


def _signs(text: str, label: str) -> dict[int, float]:
    """Each tag's offset and sign. Walks both texts, since the tag is longer than a sign and math has signs too."""
    signs, offset, label_offset = {}, 0, 0
    *pieces, last = text.split(SHEPHERD_TAG)
    for piece in pieces:
        if not label.startswith(piece, label_offset):
            raise UnusableRowError("a label that differs from its input in more than the tags")
        offset, label_offset = offset + len(piece), label_offset + len(piece)
        if label.startswith(("+", "-"), label_offset):
            signs[offset] = float(label[label_offset] == "+")
        offset, label_offset = offset + len(SHEPHERD_TAG), label_offset + (1 if offset in signs else len(SHEPHERD_TAG))
    if label[label_offset:].strip() != last.strip():
        raise UnusableRowError("a label that differs from its input in more than the tags")
    return signs


class OpenRBranch(BaseModel):
    text: str
    mc_value: Share | None = None
    children: list["OpenRBranch"] = []


class Prefix(BaseModel):
    solution_prefix: str
    mc_value: Share | None = None


class OpenRRow(BaseModel):
    question: str
    final_answer: str | float | None = None
    reasoning_steps: OpenRBranch | list[Prefix]


def read_openr(fields: Record) -> Tree:
    """Reads one record. A node of several paragraphs stays one step, since only its end has a value."""
    row = OpenRRow.model_validate(fields)
    steps = row.reasoning_steps
    values = _from_tree(steps, ROOT) if isinstance(steps, OpenRBranch) else _from_prefixes(row.question, steps)
    labels = [Label(node, value, 0, "openr") for node, value in values if value is not None]
    answer = "" if row.final_answer is None else str(row.final_answer)
    return Tree(Problem(row.question.strip(), answer), labels=dict.fromkeys(labels))


def _from_tree(branch: OpenRBranch, node: Node) -> Iterator[tuple[Node, float | None]]:
    for child in branch.children:
        below = (*node, child.text) if child.text.strip() else node
        if below != node:
            yield below, child.mc_value
        yield from _from_tree(child, below)


def _from_prefixes(question: str, prefixes: list[Prefix]) -> Iterator[tuple[Node, float | None]]:
    if not all(each.solution_prefix.startswith(question) for each in prefixes):
        raise UnusableRowError("a prefix that does not begin with its question")
    nodes = {"": ROOT}
    for prefix in sorted(prefixes, key=lambda each: len(each.solution_prefix.rstrip())):
        if text := prefix.solution_prefix[len(question) :].strip():
            # A parent ends where a step can: "x = 1" is not the parent of "x = 12".
            parents = [known for known in nodes if text.startswith(known) and text[len(known) :][:1].isspace()]
            parent = max(parents, key=len, default="")
            nodes.setdefault(text, (*nodes[parent], text[len(parent) :].strip()))
            yield nodes[text], prefix.mc_value
