"""One JSON request to a server, and trying it again. Each client words the failures for its own user."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TypeVar

import aiohttp

from prmflow.core.files import Record

Result = TypeVar("Result")

SHORT_SECONDS = 30
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0


class RequestError(Exception):
    def __init__(self, text: str, status: int | None = None, pause: float = 0.0) -> None:
        """`text` is the server's, or without a `status` why there is none. `pause` is the wait that it asked for."""
        super().__init__(text if status is None else f"status {status}, {text[:500]}")
        self.text, self.status, self.pause = text, status, pause

    @property
    def refuses_key(self) -> bool:
        return self.status in (401, 403)

    @property
    def timed_out(self) -> bool:
        return isinstance(self.__cause__, TimeoutError)


class TransientError(RequestError):
    """Another try may succeed."""


async def request_json(
    session: aiohttp.ClientSession,
    url: str,
    body: Record | None = None,
    *,
    key: str | None = None,
    headers: Mapping[str, str] | None = None,
    silence: float | None = None,
    follows_redirects: bool = False,
) -> Record:
    """Posts `body`, or without one gets `url`. `silence` is for how many seconds the server may send nothing."""
    try:
        async with session.request(
            "GET" if body is None else "POST",
            url,
            json=body,
            headers={**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})},
            timeout=aiohttp.ClientTimeout(sock_connect=SHORT_SECONDS, sock_read=silence),
            allow_redirects=follows_redirects,
        ) as response:
            status, text = response.status, await response.text(errors="replace")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise TransientError(str(error) or type(error).__name__) from error
    with suppress(ValueError):
        if status == 200 and isinstance(reply := json.loads(text), dict):
            return reply
    pause = 0.0
    with suppress(KeyError, ValueError):  # It may also be a date.
        pause = max(0.0, min(float(response.headers["Retry-After"]), 86400))
    # A proxy in front of a server that is starting may answer 200 with a page of its own.
    kind = TransientError if status in (200, 408, 429) or status >= 500 else RequestError
    raise kind(text.replace(key, "...") if key else text, status, pause)  # A server may quote the request.


async def retried(attempt: Callable[[], Awaitable[Result]], seconds: float) -> Result:
    """Tries again after ever longer pauses, for `seconds` from the first failure, and then raises the last."""
    deadline, pause = None, FIRST_PAUSE
    while True:
        try:
            return await attempt()
        except TransientError as error:
            deadline = deadline or time.monotonic() + seconds
            if (left := deadline - time.monotonic()) <= 0:
                raise
            await asyncio.sleep(min(max(pause * random.uniform(0.5, 1), error.pause), left))
            pause = min(2 * pause, LONGEST_PAUSE)
