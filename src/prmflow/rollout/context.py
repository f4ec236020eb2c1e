"""Handling requests that exceed a server's context length."""

from contextlib import suppress
from dataclasses import replace

from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.inference.completions import Complete, Completion, ContextError, Request

LONGER_CONTEXT = "Give the server a longer context (--max-model-len in vLLM), or lower policy.max_tokens."


class WithinContext:
    """Retries with a lower `max_tokens` when the steps fill the context. A question that does not fit is an error."""

    def __init__(self, complete: Complete) -> None:
        self._complete, self._fitting = complete, set[str]()

    async def __call__(self, request: Request) -> list[Completion]:
        try:
            return await self._complete(request)
        except ContextError:
            if request.bare_prompt in ("", request.prompt):
                raise
        if request.family not in self._fitting:
            await self._complete(replace(request, prompt=request.bare_prompt, n=1))
            self._fitting.add(request.family)
        # Some servers want room for all of max_tokens, though the solution may need few.
        while (request := replace(request, max_tokens=request.max_tokens // 2)).max_tokens:
            with suppress(ContextError):
                return await self._complete(request)
        return [Completion("", 0, "length")] * request.n


def too_long(problem: Problem, error: ContextError, remedy: str = LONGER_CONTEXT) -> InputError:
    return InputError(f"The problem {problem.quoted} does not fit: {error} {remedy} Finished samples are kept.")
