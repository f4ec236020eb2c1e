"""The client of the operator's policy. It does not retry, since OpenAI's clients do."""

import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import aiohttp
from pydantic import ValidationError

from prmflow.clients.http import RequestError, request_json
from prmflow.core.errors import InputError, without_credentials
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.serving.gateway.schemas import ChatError, Completion

SILENCE_SECONDS = 600
CLIENTS_FAULTS = (400, 404, 413, 422, 429)
"""The policy's statuses that are passed on. Any other failure is the operator's to mend."""
REFUSALS_OF_N = (400, 422, 500, 501)
"""The statuses of servers that give only one reply to a request. Their messages have nothing in common."""


class Policy:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self._session, self._url, self._key = session, url, key

    async def models(self) -> Record:
        try:
            return await self._call("/models")
        except RequestError as error:
            raise self._explained(error) from None

    async def complete(self, body: Record) -> Completion | None:
        """None if the policy may have refused only because `body` asks for several replies."""
        try:
            return Completion.model_validate(await self._call("/chat/completions", body))
        except RequestError as error:
            if "n" in body and error.status in REFUSALS_OF_N:
                return None
            raise self._explained(error) from None
        except ValidationError:
            raise self._failure(502, "sent something other than a chat completion", "") from None

    async def _call(self, route: str, body: Record | None = None) -> Record:
        return await request_json(self._session, self._url + route, body, key=self._key, silence=SILENCE_SECONDS)

    def _explained(self, error: RequestError) -> ChatError:
        if error.timed_out:
            return self._failure(504, "did not answer in time", "")
        if error.status is None:
            return self._failure(502, "cannot be reached", str(error))
        if error.refuses_key:
            return self._failure(
                502, "wants a key that this server lacks", "Name its variable in --policy-key-variable."
            )
        if error.status not in CLIENTS_FAULTS:
            return self._failure(502, f"failed with status {error.status}", error.text[:300])
        refusal = _refusal(error.status, error.text)
        if error.pause:
            refusal.headers["Retry-After"] = str(math.ceil(error.pause))
        return refusal

    def _failure(self, status: int, what: str, detail: str) -> ChatError:
        """Only the operator is told the address and the detail."""
        note(f"warning: the policy at {self._url} {what}. {detail}")
        return ChatError(status, f"The policy {what}. See the server's log.", code="policy_failed")


@asynccontextmanager
async def open_policy(url: str, key: str | None) -> AsyncIterator[Policy]:
    # The policy has a queue of its own, which it manages better than a pool of connections would.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield Policy(session, base_url(url), key)


def base_url(url: str) -> str:
    """As an OpenAI client takes it. A bare host gets `/v1`."""
    if without_credentials(url) != url:
        raise InputError("--policy-url must not hold a password. Name the key's variable in --policy-key-variable.")
    with suppress(ValueError):
        if (parts := urlsplit(url := url.rstrip("/").removesuffix("/chat/completions"))).scheme in ("http", "https"):
            return url if parts.path else f"{url}/v1"
    raise InputError(f"--policy-url is {url!r}. Give the policy's base URL, such as http://127.0.0.1:8001/v1.")


def _refusal(status: int, text: str) -> ChatError:
    with suppress(ValueError, AttributeError, LookupError, TypeError):
        error = (reply := json.loads(text)).get("error", reply)
        code = error.get("code")
        return ChatError(status, str(error["message"]), error.get("param"), code if isinstance(code, str) else None)
    return ChatError(status, f"The policy refused the request: {text[:500]}")
