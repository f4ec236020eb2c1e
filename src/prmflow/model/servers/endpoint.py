"""The one helper that sends requests to any server, and on it the client of one OpenAI-style server.

The client routes among the server's data-parallel replicas, and tells a long queue from a failure.
"""

import asyncio
import json
import os
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, ValidationError

from prmflow.config.hub import ModelSource, check_pin
from prmflow.config.params import RuntimeParams
from prmflow.core.concurrency import RequestLimits
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import beat, count_tokens

Result = TypeVar("Result")
Schema = TypeVar("Schema", bound=BaseModel)

SHORT_SECONDS = 30
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0

SEQUENCES_IN_FLIGHT = 2048
"""Twice vLLM's maximum batch of 1,024: enough to keep it busy, and more would only queue there."""
MAX_ASSIGNMENTS = 100_000

SECONDS_BETWEEN_POLLS = 10
POLLS_PER_TIMEOUT = 4
"""A silent server is polled for progress at least this many times within runtime.request_seconds."""
TIMEOUTS_PER_REQUEST = 20
"""After this many times runtime.request_seconds, a request counts as lost even if the server answers others."""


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


class RefusedRequestError(InputError):
    def __init__(self, url: str, cause: str, remedy: str) -> None:
        self.cause, self.refusal = cause, f"{url} refused a request ({cause})."
        super().__init__(f"{self.refusal} {remedy}")


async def send_request(
    session: aiohttp.ClientSession,
    url: str,
    body: Record | None = None,
    *,
    read: Callable[[str], Result],
    key: str | None = None,
    headers: Mapping[str, str] | None = None,
    silence: float | None = None,
    follows_redirects: bool = False,
) -> Result:
    """Posts `body`, or without one gets `url`. `silence` is for how many seconds the server may send nothing.

    `read` parses the reply, and raises `ValueError` for one that is of no use.
    """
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
    if status == 200:
        with suppress(ValueError):
            return read(text)
    pause = 0.0
    with suppress(KeyError, ValueError):  # It may also be a date.
        pause = max(0.0, min(float(response.headers["Retry-After"]), 86400))
    # A proxy in front of a server that is starting may answer 200 with a page of its own.
    kind = TransientError if status in (200, 408, 429) or status >= 500 else RequestError
    raise kind(text.replace(key, "...") if key else text, status, pause)  # A server may quote the request.


def _json_object(text: str) -> Record:
    if not isinstance(reply := json.loads(text), dict):
        raise ValueError("It is not a JSON object.")
    return reply


request_json = partial(send_request, read=_json_object)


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


def validated(schema: type[Schema], reply: Record) -> Schema:
    try:
        return schema.model_validate(reply)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))
        raise TransientError(f"its reply has {first['input']!r:.60} at {location}: {first['msg']}") from None


def key_in(variable: str | None, parameter: str) -> str | None:
    if variable is not None and not os.environ.get(variable, "").strip():
        raise InputError(f"The environment variable named in {parameter} is not set. Export the key in it.")
    return variable and os.environ[variable].strip()


class ParameterNames(NamedTuple):
    """The parameters that error messages tell the user to check."""

    urls: str = "runtime.urls"
    variable: str = "runtime.api_key_variable"


class ListedModel(BaseModel):
    id: str
    root: str | None = None
    owned_by: str | None = None


class ModelList(BaseModel):
    """The reply to /v1/models."""

    data: list[ListedModel]


class Endpoint:
    def __init__(
        self, url: str, session: aiohttp.ClientSession, model: ModelSource, runtime: RuntimeParams, keys: ParameterNames
    ) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.name: str | None = None
        """The model's name on the server. None until checked, and after a failure, since it may have restarted."""
        self.is_vllm = False
        self.is_lost, self.next_try = False, 0.0
        """Its pool sends a lost server nothing before `next_try`, unless all are lost."""
        self._model, self._runtime, self._keys = model, runtime, keys
        key = key_in(runtime.api_key_variable, keys.variable)
        self._send = partial(send_request, session, key=key, follows_redirects=True)
        self._short_seconds = min(runtime.request_seconds, SHORT_SECONDS)
        self._requests = asyncio.Semaphore(runtime.concurrency)
        self._ranks, self._replica_for, self._generated = list[str](), _router([]), dict[str, float]()
        self._progressed_at = self._polled_at = 0.0

    async def check(self) -> None:
        model, offered = self._model, validated(ModelList, await self._call("/v1/models")).data
        entry = next((each for each in offered if model.name in (each.id, each.root)), None)
        if entry is None:
            raise InputError(
                f"{self.url} serves {', '.join(each.id for each in offered) or 'no model'}, and {model.parameter} "
                f"is {model.name}. Change that or {self._keys.urls}: samples are stored under the model's name."
            )
        if self._runtime.urls and entry.root:
            check_pin(model, "served from", entry.root)
        self.is_vllm = entry.owned_by == "vllm"
        self._generated = await self._generated_tokens()
        if (ranks := sorted(self._generated)) != self._ranks:
            self._ranks, self._replica_for = ranks, _router(ranks)
        self.name = entry.id

    async def post(self, route: str, body: Record, family: str, limits: RequestLimits) -> Any:
        if self.name is None:
            await self.check()
        body, replica = body | {"model": self.name}, self._replica_for(family)
        async with replica.room_for(body.get("n", 1)), self._requests:
            await limits.admit()
            call = asyncio.ensure_future(self._call(route, body, replica.headers))
            try:
                await self._watch(call)
                reply = call.result()
            finally:
                call.cancel()
        self._progress()
        return reply

    async def _watch(self, call: asyncio.Future[Any]) -> None:
        """Waits for as long as the server answers other requests, or its count of generated tokens grows."""
        limit, sent_at = self._runtime.request_seconds, time.monotonic()
        pause = min(limit / POLLS_PER_TIMEOUT, SECONDS_BETWEEN_POLLS)
        while not (await asyncio.wait([call], timeout=pause))[0]:
            if time.monotonic() - self._polled_at >= pause:
                self._polled_at = time.monotonic()
                if (generated := await self._generated_tokens()) and generated != self._generated:
                    before, self._generated = self._generated or generated, generated
                    count_tokens(max(round(sum(generated.values()) - sum(before.values())), 0))
                    self._progress()
            now = time.monotonic()
            if not call.done() and now - max(sent_at, self._progressed_at) > limit:
                raise TransientError(f"it showed no progress for {limit} s") from TimeoutError()
            if not call.done() and now - sent_at > TIMEOUTS_PER_REQUEST * limit:
                raise TransientError(f"a request had no answer after {now - sent_at:.0f} s")

    def _progress(self) -> None:
        self._progressed_at = time.monotonic()
        beat()

    async def _generated_tokens(self) -> dict[str, float]:
        """Each replica's count of generated tokens, from vLLM's /metrics. Empty for other servers."""
        if self.is_vllm:
            with suppress(RequestError, TimeoutError):
                async with asyncio.timeout(self._short_seconds):
                    return await self._send(f"{self.url}/metrics", read=_token_counts)
        return {}

    async def _call(self, route: str, body: Record | None = None, headers: dict[str, str] | None = None) -> Any:
        url, silence = self.url + route, None if body else self._short_seconds
        try:
            reply = await self._send(url, body, read=_json_object, headers=headers, silence=silence)
        except TransientError:
            raise
        except RequestError as error:
            if error.refuses_key:
                raise InputError(f"{url} refused the key. Name its variable in {self._keys.variable}.") from None
            raise RefusedRequestError(url, str(error), self._remedy(route, str(error))) from None
        if reply.get("error"):
            raise TransientError("status 200 with no result")
        return reply

    def _remedy(self, route: str, cause: str) -> str:
        if route == "/v1/completions" and ("chat" in cause or "max_completion_tokens" in cause):
            return "If this model can only chat, set policy.prompt to chat_api."
        if "max_tokens" in cause:
            return f"Check {self._model.parameter.rpartition('.')[0]}.max_tokens."
        return f"Check {self._model.parameter} and its settings."


def _token_counts(metrics: str) -> dict[str, float]:
    samples = (each for family in text_string_to_metric_families(metrics) for each in family.samples)
    counts = (each for each in samples if each.name == "vllm:generation_tokens_total")
    return {each.labels.get("engine", "0"): each.value for each in counts}


class Replica:
    def __init__(self, rank: str | None) -> None:
        self.headers = {} if rank is None else {"X-data-parallel-rank": rank}
        self.load = 0
        """The sequences in flight, and those that wait here."""
        self._in_flight, self._turn, self._freed = 0, asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def room_for(self, sequences: int) -> AsyncIterator[None]:
        """Waits for capacity, first come first served, so that small requests cannot starve a large one."""
        self.load += sequences
        admitted = 0
        try:
            async with self._turn:
                while self._in_flight and self._in_flight + sequences > SEQUENCES_IN_FLIGHT:
                    self._freed.clear()
                    await self._freed.wait()
                admitted = sequences
                self._in_flight += admitted
            yield
        finally:
            self.load -= sequences
            self._in_flight -= admitted
            self._freed.set()


def _router(ranks: Sequence[str]) -> Callable[[str], Replica]:
    """Pins each problem to the replica that was least loaded. vLLM's own balancing would prefill it on all of them."""
    replicas = [Replica(rank) for rank in ranks] if len(ranks) > 1 else [Replica(None)]
    return lru_cache(MAX_ASSIGNMENTS)(lambda _problem: min(replicas, key=lambda each: each.load))
