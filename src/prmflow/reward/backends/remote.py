"""The backend that calls a remote `prmflow serve`."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp

from prmflow.core.context import context_in, own_text
from prmflow.core.errors import InputError, RunError, without_credentials
from prmflow.core.files import Record
from prmflow.core.steps import MAX_STEPS
from prmflow.reward.batcher import BadSolutionError, Batcher
from prmflow.reward.protocol import Solution
from prmflow.reward.scores import ScoringConfig, StepProbabilities

KEY_VARIABLE = "PRMFLOW_API_KEY"
SOLUTIONS_PER_REQUEST = 16
"""Small enough that long solutions stay under the server's limit on a request body."""
TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=1200)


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
            reply = await _post(self.session, self.url, batch)
            if reply["version"] != self.version:
                raise RunError(
                    f"{self.url} went from version {self.version} to {reply['version']} meanwhile, and scores of two "
                    "models must not be mixed. Run again."
                )
            results += [StepProbabilities(**each) for each in reply["probabilities"]]
        return results


@asynccontextmanager
async def open_remote(url: str) -> AsyncIterator[RemoteBackend]:
    if without_credentials(url) != url:
        raise InputError(f"A URL must not hold a password. Export the server's key as {KEY_VARIABLE}.")
    url, key = url.rstrip("/").removesuffix("/v1"), os.environ.get(KEY_VARIABLE, "").strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.ClientSession(headers=headers, timeout=TIMEOUT) as session:
        reply = await _post(session, url, [])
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

        async with open_remote(self._url) as backend:
            self.scoring, batcher = backend.scoring, Batcher(backend)
            return await asyncio.gather(*map(ask, solutions))


async def _post(session: aiohttp.ClientSession, url: str, solutions: Sequence[Solution]) -> Record:
    asked = [
        {
            "problem": own_text(problem),
            "steps": list(map(own_text, steps[:MAX_STEPS])),
            "contexts": list(map(context_in, (problem, *steps[:MAX_STEPS]))),
        }
        for problem, steps in solutions
    ]
    body = {"solutions": asked, "stops_at_context": True}
    try:
        async with session.post(f"{url}/v1/probabilities", json=body, allow_redirects=False) as response:
            if response.status == 200 and "scoring" in (reply := await response.json()):
                return dict(reply)
            status, text = response.status, (await response.text(errors="replace"))[:500]
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise RunError(f"{url} does not answer ({error}). Check that `prmflow serve` runs there.") from None
    if status == 401:
        raise InputError(f"{url} refused the key. Export the server's key as {KEY_VARIABLE}.")
    if status in (413, 422):
        raise InputError(f"{url} refused a solution: {text}")
    raise RunError(f"{url} answered with status {status}: {text} Check that it is a `prmflow serve` of this release.")
