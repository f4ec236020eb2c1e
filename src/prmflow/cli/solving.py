"""`prmflow solve`."""

import asyncio
from itertools import zip_longest

from prmflow.config.params import Params
from prmflow.core.errors import InputError, RunError
from prmflow.core.progress import note
from prmflow.core.steps import strip_blank_lines
from prmflow.domains.loading import get_domain
from prmflow.registry.choice import ModelChoice
from prmflow.search.explorer import Candidate
from prmflow.workspace.folder import params_of
from prmflow.workspace.models import solve_question
from prmflow.workspace.needs import refuse_conflicts


def solve(question: str, choice: ModelChoice) -> None:
    if not question.strip():
        raise InputError("The question is empty. Give it in quotes, as one argument.")
    params = refuse_conflicts(params_of(choice.workspace))
    if (best := asyncio.run(_solve(question.strip(), choice, params))) is None:
        raise RunError("The policy wrote no usable step. Raise policy.max_tokens or search.candidates.")
    scores = [f"{each:.2f}" for each in best.scored.scores[: len(best.steps) - best.unread]]
    for step, step_score in zip_longest(best.steps, scores, fillvalue="   -"):
        print(f"{step_score}  {strip_blank_lines(step)}".replace("\n", "\n      "))
    if best.unread:
        note("warning: this solution is longer than the reward model's context, so its ending was not checked.")
    if not best.answer:
        print("No answer within the limits under `search` in params.yaml.")
    elif not get_domain(params).is_preformatted:
        print(f"Answer: {best.answer}")


async def _solve(question: str, choice: ModelChoice, params: Params) -> Candidate | None:
    async with choice.open_backend(incremental=True) as backend:
        note(f"Searching with the policy {params.policy.model}")
        return await solve_question(question, backend, params)
