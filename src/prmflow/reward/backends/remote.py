"""The backend that calls a remote `prmflow serve`."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from prmflow.core.context import context_in, own_text
from prmflow.core.errors import InputError, RunError, without_credentials
from prmflow.core.files import Record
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
    stops_at_context: bool

    async def probabilities(self, solutions: Sequence[Solution]) -> list[StepProbabilities]:
        results = []
        for first in range(0, len(solutions), SOLUTIONS_PER_REQUEST):
            batch = solutions[first : first + SOLUTIONS_PER_REQUEST]
            reply = await _post(self.session, self.url, batch, self.stops_at_context)
            if reply["version"] != self.version:
                raise RunError(
                    f"{self.url} went from version {self.version} to {reply['version']} meanwhile, and scores of two "
                    "models must not be mixed. Run again."
                )
            results += [StepProbabilities(**each) for each in reply["probabilities"]]
        return results


@asynccontextmanager
async def open_remote(url: str, stops_at_context: bool = False) -> AsyncIterator[RemoteBackend]:
    if without_credentials(url) != url:
        raise InputError(f"A URL must not hold a password. Export the server's key as {KEY_VARIABLE}.")
    url, key = url.rstrip("/").removesuffix("/v1"), os.environ.get(KEY_VARIABLE, "").strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.ClientSession(headers=headers, timeout=TIMEOUT) as session:
        reply = await _post(session, url, [], stops_at_context)
        yield RemoteBackend(
            session, url, reply["version"], ScoringConfig.from_record(reply["scoring"]), stops_at_context
        )


async def _post(
    session: aiohttp.ClientSession, url: str, solutions: Sequence[Solution], stops_at_context: bool
) -> Record:
    asked = [
        {
            "problem": own_text(problem),
            "steps": list(map(own_text, steps)),
            "contexts": list(map(context_in, (problem, *steps))),
        }
        for problem, steps in solutions
    ]
    body = {"solutions": asked, "stops_at_context": stops_at_context}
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
