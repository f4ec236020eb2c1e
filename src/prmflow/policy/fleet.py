"""Servers that offer one model: which one a request goes to, and what happens when it fails."""

import asyncio
import os
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp

from prmflow.config.runtime import Runtime
from prmflow.errors import InputError, RunError
from prmflow.files import Record, digest
from prmflow.models.pins import hold
from prmflow.models.source import ModelSource
from prmflow.progress import beat, note

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
FAILURES_BEFORE_MOVING = 3
"""A passing failure is not worth the loss of a problem's prefix cache."""
FIRST_CONTACT_SECONDS = 5.0
"""A misspelt URL should not take as long to report as an outage does."""
TOO_LONG = re.compile(r"context length|maximum model length|max_model_len")


class PromptTooLongError(InputError):
    pass


class _PassingError(Exception):
    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class Keys(NamedTuple):
    """The parameters that a message should send the user to."""

    urls: str = "runtime.urls"
    variable: str = "runtime.api_key_variable"


@dataclass
class _Server:
    url: str
    name: str | None = None
    """Under which it serves the model. None until it is checked, and again after a failure: it may have restarted."""
    is_lost: bool = False
    next_try: float = 0.0


class Fleet:
    def __init__(self, session: aiohttp.ClientSession, model: ModelSource, runtime: Runtime, keys: Keys) -> None:
        self._session, self._model, self._runtime, self._keys = session, model, runtime, keys
        self._key = key_in(runtime.api_key_variable, keys.variable)
        self._servers: list[_Server] = []

    async def connect(self, urls: Sequence[str]) -> None:
        """One server is enough to start with. The others join when they answer."""
        self._servers = [_Server(url.rstrip("/").removesuffix("/v1")) for url in urls]
        deadline = time.monotonic() + min(FIRST_CONTACT_SECONDS, self._runtime.retry_seconds)
        while True:
            results = await asyncio.gather(*map(self._check, self._servers), return_exceptions=True)
            failed = [(server, error) for server, error in zip(self._servers, results, strict=True) if error]
            if refusal := next((error for _, error in failed if not isinstance(error, _PassingError)), None):
                raise refusal
            if len(failed) < len(urls):
                break
            if time.monotonic() > deadline:
                raise self._outage(*failed[0])
            await asyncio.sleep(FIRST_PAUSE)
        for server, error in failed:
            self._lose(server, error)

    async def post(self, route: str, body: Record, family: str = "") -> Any:
        """Requests of one family go to one server, whose prefix cache then holds their prompts."""
        failures, deadline = 0, None
        while True:
            server = self._server_for(family)
            try:
                if server.name is None:
                    await self._check(server)
                reply = await self._call(server, "POST", route, body | {"model": server.name})
            except _PassingError as error:
                server.name, failures = None, failures + 1
                deadline = deadline or time.monotonic() + self._runtime.retry_seconds
                if failures >= FAILURES_BEFORE_MOVING or server.is_lost or isinstance(error.__cause__, TimeoutError):
                    self._lose(server, error)
                if time.monotonic() >= deadline:
                    raise self._outage(server, error) from None
                pause = min(FIRST_PAUSE * 2 ** min(failures - 1, 10), LONGEST_PAUSE) * random.uniform(0.5, 1)
                await asyncio.sleep(min(max(pause, error.pause), deadline - time.monotonic()))
                continue
            if server.is_lost:
                server.is_lost = False
                note(f"{server.url} answers again.")
            beat()
            return reply

    def _server_for(self, family: str) -> _Server:
        """By rendezvous hashing, so that the loss of a server moves only that server's problems."""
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

    async def _check(self, server: _Server) -> None:
        model, offered = self._model, (await self._call(server, "GET", "/v1/models")).get("data", [])
        entry = next((each for each in offered if model.name in (each["id"], each.get("root"))), None)
        if entry is None:
            raise InputError(
                f"{server.url} serves {', '.join(each['id'] for each in offered) or 'no model'}, and {model.parameter} "
                f"is {model.name}. Change that or {self._keys.urls}: samples are stored under the model's name."
            )
        if self._runtime.urls and entry.get("root"):
            hold(model, "served from", entry["root"])
        server.name = entry["id"]

    async def _call(self, server: _Server, method: str, route: str, body: Record | None = None) -> Any:
        url, headers = server.url + route, {"Authorization": f"Bearer {self._key}"} if self._key else {}
        silence = self._runtime.request_seconds if body else min(self._runtime.request_seconds, 30)
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=silence)
        try:
            async with self._session.request(method, url, json=body, headers=headers, timeout=timeout) as response:
                if response.status == 200:
                    return _whole(await response.json())
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _PassingError(str(error) or type(error).__name__) from error
        # A server may quote the request that it refuses.
        cause = f"status {response.status}, {(text.replace(self._key, '...') if self._key else text)[:300]}"
        if response.status in (401, 403):
            raise InputError(f"{url} refused the key. Name its variable in {self._keys.variable}.")
        if response.status < 500 and response.status not in (408, 429):
            kind = PromptTooLongError if TOO_LONG.search(cause) else InputError
            raise kind(f"{url} refused a request ({cause}). Check {self._model.parameter} and its settings.")
        with suppress(KeyError, ValueError):
            raise _PassingError(cause, float(response.headers["Retry-After"]))
        raise _PassingError(cause)


def key_in(variable: str | None, parameter: str) -> str | None:
    if variable is not None and not os.environ.get(variable, "").strip():
        raise InputError(f"The environment variable named in {parameter} is not set. Export the key in it.")
    return variable and os.environ[variable].strip()


def _whole(reply: Any) -> Record:
    """A server that is shutting down ends its samples early. They must not pass for the policy's work."""
    if not isinstance(reply, dict) or reply.get("error"):
        raise _PassingError("status 200 with no result")
    for choice in reply.get("choices", []):
        if choice.get("finish_reason") not in ("stop", "length"):
            raise _PassingError(f"a sample ended in {choice.get('finish_reason')}")
    return reply
