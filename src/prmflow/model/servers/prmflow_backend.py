"""The backend that calls a remote `prmflow serve`."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp

from prmflow.core.errors import InputError, RunError, without_credentials
from prmflow.core.files import Record
from prmflow.core.steps import MAX_STEPS, context_in, own_text
from prmflow.model.batcher import BadSolutionError, Batcher
from prmflow.model.scores import ScoringConfig, Solution, StepProbabilities
from prmflow.model.servers.endpoint import RequestError, request_json, retried

KEY_VARIABLE = "PRMFLOW_API_KEY"
SOLUTIONS_PER_REQUEST = 16
"""Small enough that long solutions stay under the server's limit on a request body."""
SILENCE_SECONDS = 1200
RETRY_SECONDS = 120
"""Long enough for a restart, so that one does not end a run of RL."""


@dataclass(frozen=True)
class RemoteBackend:
    session: aiohttp.ClientSession
    url: str
    version: int | None
    scoring: ScoringConfig

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        results = []
        for first in range(0, len(solutions), SOLUTIONS_PER_REQUEST):
            batch = solutions[first : first + SOLUTIONS_PER_REQUEST]
            reply = await _post(self.session, self.url, batch, RETRY_SECONDS)
            if reply["version"] != self.version:
                raise RunError(
                    f"{self.url} went from version {self.version} to {reply['version']} meanwhile, and scores of two "
                    "models must not be mixed. Run again."
                )
            results += [StepProbabilities(**each) for each in reply["probabilities"]]
        return results


@asynccontextmanager
async def open_remote(url: str, has_answered: bool = False) -> AsyncIterator[RemoteBackend]:
    """A server that has never answered is not waited for, since its URL may be mistyped."""
    if without_credentials(url) != url:
        raise InputError(f"A URL must not hold a password. Export the server's key as {KEY_VARIABLE}.")
    url = url.rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession() as session:
        reply = await _post(session, url, [], RETRY_SECONDS if has_answered else 0)
        yield RemoteBackend(session, url, reply["version"], ScoringConfig.from_record(reply["scoring"]))


class RemoteModel:
    """The same for callers that are not coroutines. Each call is answered by one version."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.probabilities([])

    def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        # On a thread of its own, since a notebook already runs an event loop on this one.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self._ask(solutions)).result()

    async def _ask(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        async def ask(solution: Solution) -> StepProbabilities:
            with suppress(BadSolutionError):  # It is over the server's limit on a request, so none of it is read.
                if solution[1]:
                    return (await batcher.probabilities([solution]))[0]
            return StepProbabilities([], [])

        async with open_remote(self._url, has_answered=hasattr(self, "scoring")) as backend:
            self.scoring, batcher = backend.scoring, Batcher(backend)
            return await asyncio.gather(*map(ask, solutions))


async def _post(session: aiohttp.ClientSession, url: str, solutions: Sequence[Solution], seconds: float) -> Record:
    asked = [
        {
            "problem": own_text(problem),
            "steps": list(map(own_text, steps[:MAX_STEPS])),
            "contexts": list(map(context_in, (problem, *steps[:MAX_STEPS]))),
        }
        for problem, steps in solutions
    ]
    body = {"solutions": asked, "stops_at_context": True}
    key, remedy = os.environ.get(KEY_VARIABLE, "").strip(), "Check that `prmflow serve` of this release runs there."

    async def send() -> Record:
        try:
            return await request_json(session, f"{url}/v1/probabilities", body, key=key, silence=SILENCE_SECONDS)
        except RequestError as error:
            if error.status == 500 and "NaN" in error.text:  # Another try would give the same.
                raise RunError(f"{url} cannot score a solution: {error.text[:500]}") from None
            raise

    try:
        reply = await retried(send, seconds)
    except RequestError as error:
        if error.refuses_key:
            raise InputError(f"{url} refused the key. Export the server's key as {KEY_VARIABLE}.") from None
        if error.status in (413, 422):
            raise InputError(f"{url} refused a solution: {error.text[:500]}") from None
        raise RunError(f"{url} does not answer ({error}). {remedy}") from None
    if "scoring" not in reply:
        raise RunError(f"{url} gives no scores. {remedy}")
    return reply
