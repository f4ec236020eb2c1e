"""A pool of servers for one model, with routing, retries and failover."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from prmflow.clients.endpoint import Endpoint, ParameterNames
from prmflow.clients.http import LONGEST_PAUSE, TransientError, retried
from prmflow.clients.limits import RequestLimits
from prmflow.config.runtime import Runtime
from prmflow.core.errors import RunError
from prmflow.core.files import Record, digest
from prmflow.core.progress import note
from prmflow.inference.source import ModelSource

FAILURES_BEFORE_MOVING = 3
"""Moving a problem to another server loses its prefix cache, so brief failures are retried in place."""
FIRST_CONTACT_SECONDS = 5.0
"""A misspelt URL should not take as long to report as an outage does."""


@dataclass
class _Server:
    endpoint: Endpoint
    is_lost: bool = False
    next_try: float = 0.0

    @property
    def url(self) -> str:
        return self.endpoint.url


class ServerPool:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        model: ModelSource,
        runtime: Runtime,
        keys: ParameterNames,
        limits: RequestLimits | None = None,
    ) -> None:
        self._session, self._model, self._runtime, self._keys = session, model, runtime, keys
        self._limits = limits or RequestLimits()
        self._servers: list[_Server] = []

    async def connect(self, urls: Sequence[str]) -> None:
        """One server is enough to start with. The others join when they answer."""
        self._servers = [_Server(Endpoint(url, self._session, self._model, self._runtime, self._keys)) for url in urls]

        async def unreachable() -> list[tuple[_Server, BaseException]]:
            results = await asyncio.gather(*(each.endpoint.check() for each in self._servers), return_exceptions=True)
            failed = [(server, error) for server, error in zip(self._servers, results, strict=True) if error]
            if refusal := next((error for _, error in failed if not isinstance(error, TransientError)), None):
                raise refusal
            if len(failed) == len(urls):
                raise failed[0][1]
            return failed

        try:
            failed = await retried(unreachable, min(FIRST_CONTACT_SECONDS, self._runtime.retry_seconds))
        except TransientError as error:
            raise self._outage(self._servers[0], error) from None
        for server, cause in failed:
            self._lose(server, cause)

    @property
    def is_vllm(self) -> bool:
        return any(server.endpoint.is_vllm for server in self._servers)

    async def post(self, route: str, body: Record, family: str = "", read: Callable[[Record], Any] = dict) -> Any:
        """Requests with the same `family` (a problem) go to the same server, to hit its prefix cache.

        A reply that `read` rejects with a `TransientError` is requested again.
        """
        failed: list[_Server] = []

        async def attempt() -> Any:
            server = self._server_for(family)
            try:
                reply = read(await server.endpoint.post(route, body, family, self._limits))
            except TransientError as error:
                server.endpoint.name = None
                failed.append(server)
                if len(failed) >= FAILURES_BEFORE_MOVING or server.is_lost or error.timed_out:
                    self._lose(server, error)
                raise
            if server.is_lost:
                server.is_lost = False
                note(f"{server.url} answers again.")
            return reply

        try:
            return await retried(attempt, self._runtime.retry_seconds)
        except TransientError as error:
            raise self._outage(failed[-1], error) from None

    def _server_for(self, family: str) -> _Server:
        """Uses rendezvous hashing, so that losing a server moves only that server's problems."""
        now = time.monotonic()
        usable = [server for server in self._servers if not server.is_lost or server.next_try <= now] or self._servers
        server = max(usable, key=lambda each: digest(family, each.url)) if len(usable) > 1 else usable[0]
        if server.is_lost:  # One request at a time finds out whether it is back.
            server.next_try = now + LONGEST_PAUSE
        return server

    def _lose(self, server: _Server, cause: BaseException) -> None:
        if not server.is_lost:
            note(f"{server.url} is failing ({cause}). Its requests go to any other server, or are retried.")
        server.is_lost, server.next_try = True, time.monotonic() + LONGEST_PAUSE

    def _outage(self, server: _Server, cause: BaseException) -> RunError:
        return RunError(
            f"{server.url} keeps failing ({cause}). Check the server and {self._keys.urls}, and run again; finished "
            "samples are kept."
        )
