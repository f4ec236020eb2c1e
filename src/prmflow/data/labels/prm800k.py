"""PRM800K (Lightman et al., 2023), labelled by OpenAI's labellers: both phases, and the copy with one row per step."""

from typing import Literal

from pydantic import BaseModel

from prmflow.core.files import Record
from prmflow.core.problem import Problem
from prmflow.core.tree import ROOT, Label, Node, Tree
from prmflow.data.labels.solutions import whole_solution
from prmflow.data.rows import UnusableRowError

SOURCE = "prm800k"
ANSWER_HEADING = "# Answer"
UNFINISHED = {"give_up": "a labeller who gave up", "bad_problem": "a problem that the labeller called bad"}


class Completion(BaseModel):
    text: str
    rating: Literal[-1, 0, 1] | None = None
    flagged: bool | None = None
    """True where the labeller was unsure."""


class Step(BaseModel):
    completions: list[Completion] | None = None
    """Alternatives on one prefix, and not steps that follow each other."""
    human_completion: Completion | None = None
    chosen_completion: int | None = None


class Question(BaseModel):
    problem: str
    ground_truth_answer: str | None = None
    ground_truth_solution: str | None = None
    pre_generated_steps: list[str] | None = None


class Labelling(BaseModel):
    steps: list[Step]
    finish_reason: str | None = None


class Task(BaseModel):
    question: Question
    label: Labelling
    is_quality_control_question: bool = False
    is_initial_screening_question: bool = False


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
        labels += [_label((*prefix, each.text), each.rating or 0) for each in rated]
        if step.chosen_completion is not None:
            prefix += (options[step.chosen_completion].text,)
        elif step.human_completion:
            prefix += (step.human_completion.text,)
            labels.append(_label(prefix, 1))
        elif index < len(written):  # Phase 2 chooses nothing at the error.
            prefix += (written[index],)
        else:
            break
    extra = {"solution": question.ground_truth_solution} if question.ground_truth_solution else {}
    problem = Problem(question.problem.strip(), question.ground_truth_answer or "", extra)
    return Tree(problem, [whole_solution(written, SOURCE)] if written else [], dict.fromkeys(labels))


def read_flat_row(fields: Record) -> Tree:
    row = FlatRow.model_validate(fields)
    rating = 1 if row.is_human_response else row.rating
    if rating not in (-1, 0, 1):
        raise UnusableRowError("no rating")
    problem = Problem(row.instruction.strip(), (row.answer or "") if row.is_solution else "")
    # This copy took the answer out of the step, and the answer is often all that is wrong with it.
    stated = f"\n\n{ANSWER_HEADING}\n\n{row.answer}" if row.answer and ANSWER_HEADING not in row.next_response else ""
    return Tree(problem, labels=[_label((*row.responses, (row.next_response + stated).lstrip("\n")), int(rating))])


def _label(node: Node, rating: int) -> Label:
    return Label(node, float(rating >= 0), 0, SOURCE, neutral=rating == 0)
