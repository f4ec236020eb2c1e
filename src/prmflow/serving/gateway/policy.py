"""The client of the operator's policy. It does not retry, since OpenAI's clients do."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import aiohttp
from pydantic import ValidationError

from prmflow.core.errors import InputError, without_credentials
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.serving.gateway.schemas import ChatError, Completion

TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=600)
CLIENTS_FAULTS = (400, 404, 413, 422, 429)
"""The policy's statuses that are passed on. Any other failure is the operator's to mend."""


class Policy:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self._session, self._url, self._key = session, url, key

    async def models(self) -> Record:
        return await self._call("GET", "/models", None)

    async def complete(self, body: Record) -> Completion:
        try:
            return Completion.model_validate(await self._call("POST", "/chat/completions", body))
        except ValidationError:
            raise self._failure(502, "sent something other than a chat completion", "") from None

    async def _call(self, method: str, route: str, body: Record | None) -> Record:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            async with self._session.request(
                method, self._url + route, json=body, headers=headers, allow_redirects=False
            ) as response:
                status, text = response.status, await response.text(errors="replace")
        except TimeoutError:
            raise self._failure(504, "did not answer in time", "") from None
        except aiohttp.ClientError as error:
            raise self._failure(502, "cannot be reached", str(error)) from None
        if status == 200:
            with suppress(ValueError, TypeError):
                return dict(json.loads(text))
        text = text.replace(self._key, "...") if self._key else text  # A server may quote the request.
        if status in CLIENTS_FAULTS:
            refusal = _refusal(status, text)
            if (pause := response.headers.get("Retry-After", "")).isascii() and pause.isdigit():
                refusal.headers["Retry-After"] = pause
            raise refusal
        if status in (401, 403):
            raise self._failure(
                502, "wants a key that this server lacks", "Name its variable in --policy-key-variable."
            )
        raise self._failure(502, f"failed with status {status}", text[:300])

    def _failure(self, status: int, what: str, detail: str) -> ChatError:
        """Only the operator is told the address and the detail."""
        note(f"warning: the policy at {self._url} {what}. {detail}")
        return ChatError(status, f"The policy {what}. See the server's log.", code="policy_failed")


@asynccontextmanager
async def open_policy(url: str, key: str | None) -> AsyncIterator[Policy]:
    # The policy has a queue of its own, which it manages better than a pool of connections would.
    async with aiohttp.ClientSession(timeout=TIMEOUT, connector=aiohttp.TCPConnector(limit=0)) as session:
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
