"""`prmflow score` and `prmflow solve`."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path

from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.progress import Progress, clear_line, note
from prmflow.core.steps import MAX_STEPS, strip_blank_lines
from prmflow.data.rows import Row
from prmflow.data.sources import read_json_objects
from prmflow.domains.loading import get_domain
from prmflow.pipeline.conflicts import refuse_conflicts
from prmflow.pipeline.models import solve_question
from prmflow.pipeline.workspace import Workspace, params_of
from prmflow.registry.choice import ModelChoice
from prmflow.reward.batcher import Batcher
from prmflow.reward.protocol import Solution
from prmflow.search.explorer import Candidate

SOLUTIONS_AT_ONCE = 32


def choose(
    model: str | None, layout: str | None, step_tag: str | None, precision: str | None, engine: str
) -> ModelChoice:
    return ModelChoice(Workspace.find(), model, layout, step_tag, precision, engine)


def score(file: Path, choice: ModelChoice) -> None:
    solutions = [_solution(row) for row in read_json_objects(file)]
    if not solutions:
        raise InputError(f"{file} is empty. Give one JSON object a line, with `problem` and `steps`.")
    asyncio.run(_print_scores(solutions, choice))


async def _print_scores(solutions: list[Solution], choice: ModelChoice) -> None:
    async with choice.open_backend() as backend:
        scorer = Batcher(backend)
        with Progress("score", len(solutions), "solutions") as progress:
            for first in range(0, len(solutions), SOLUTIONS_AT_ONCE):
                results = await scorer.probabilities(solutions[first : first + SOLUTIONS_AT_ONCE])
                clear_line()
                print("\n".join(json.dumps(asdict(scorer.scoring.read(each))) for each in results), flush=True)
                progress.advance(len(results))


def solve(question: str, choice: ModelChoice) -> None:
    if not question.strip():
        raise InputError("The question is empty. Give it in quotes, as one argument.")
    params = refuse_conflicts(params_of(choice.workspace))
    if (best := asyncio.run(_solve(question.strip(), choice, params))) is None:
        raise RunError("The policy wrote no usable step. Raise policy.max_tokens or search.candidates.")
    for step, step_score in zip(best.steps, best.scored.scores, strict=True):
        print(f"{step_score:.2f}  {strip_blank_lines(step)}".replace("\n", "\n      "))
    if not best.answer:
        print("No answer within the limits under `search` in params.yaml.")
    elif not get_domain(params).is_preformatted:
        print(f"Answer: {best.answer}")


async def _solve(question: str, choice: ModelChoice, params: Params) -> Candidate | None:
    async with choice.open_backend(stops_at_context=True, incremental=True) as backend:
        note(f"Searching with the policy {params.policy.model}")
        return await solve_question(question, backend, params)


def _solution(row: Row) -> Solution:
    problem, steps = row.fields.get("problem"), row.fields.get("steps")
    if not isinstance(problem, str) or not problem.strip():
        raise InputError(f"{row.where}: `problem` must be the question, as a string. Found: {problem!r:.60}")
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise InputError(f"{row.where}: `steps` must be a list of strings, one for each step. Found: {steps!r:.60}")
    if len(steps) > MAX_STEPS:
        raise InputError(f"{row.where}: {len(steps)} steps, and the limit is {MAX_STEPS}. Join or remove some.")
    return problem, steps
