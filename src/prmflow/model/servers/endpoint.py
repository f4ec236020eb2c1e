"""The client of one server: routes among its data-parallel replicas, and tells a long queue from a failure."""

import asyncio
import json
import os
import random
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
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

SHORT_SECONDS = 30
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0

SEQUENCES_IN_FLIGHT = 2048
"""Twice vLLM's maximum batch of 1,024: enough to keep it busy, and more would only queue there."""
MAX_ASSIGNMENTS = 100_000

Schema = TypeVar("Schema", bound=BaseModel)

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


class Replica:
    def __init__(self, rank: str | None) -> None:
        self.headers = {} if rank is None else {"X-data-parallel-rank": rank}
        self.load = 0
        """The sequences in flight, and those that wait here."""
        self._in_flight = 0
        self._waiting = deque[tuple[int, asyncio.Future[None]]]()

    @asynccontextmanager
    async def room_for(self, sequences: int) -> AsyncIterator[None]:
        """Waits for capacity, first come first served, so that small requests cannot starve a large one."""
        turn = asyncio.get_running_loop().create_future()
        self.load += sequences
        self._waiting.append((sequences, turn))
        self._admit()
        try:
            await turn
            yield
        finally:
            self.load -= sequences
            if turn.done() and not turn.cancelled():
                self._in_flight -= sequences
            turn.cancel()
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            sequences, turn = self._waiting[0]
            if not turn.cancelled():
                if self._in_flight and self._in_flight + sequences > SEQUENCES_IN_FLIGHT:
                    return
                self._in_flight += sequences
                turn.set_result(None)
            self._waiting.popleft()


class Replicas:
    """Pins each problem to one replica. vLLM's own load balancing would prefill its prefix on all of them."""

    def __init__(self, ranks: Sequence[str] = ()) -> None:
        self.ranks = list(ranks)
        self._each = [Replica(rank) for rank in ranks] if len(ranks) > 1 else [Replica(None)]
        self._assigned = OrderedDict[str, Replica]()

    def replica_for(self, family: str) -> Replica:
        """The problem's replica. A new problem is assigned to the least loaded one."""
        if family not in self._assigned:
            self._assigned[family] = min(self._each, key=lambda each: each.load)
            if len(self._assigned) > MAX_ASSIGNMENTS:
                self._assigned.popitem(last=False)
        self._assigned.move_to_end(family)
        return self._assigned[family]


class RefusedRequestError(InputError):
    def __init__(self, url: str, cause: str, remedy: str) -> None:
        self.cause, self.refusal = cause, f"{url} refused a request ({cause})."
        super().__init__(f"{self.refusal} {remedy}")


class ListedModel(BaseModel):
    id: str
    root: str | None = None
    owned_by: str | None = None


class ModelList(BaseModel):
    """The reply to /v1/models."""

    data: list[ListedModel]


class ParameterNames(NamedTuple):
    """The parameters that error messages tell the user to check."""

    urls: str = "runtime.urls"
    variable: str = "runtime.api_key_variable"


class Endpoint:
    def __init__(
        self, url: str, session: aiohttp.ClientSession, model: ModelSource, runtime: RuntimeParams, keys: ParameterNames
    ):
        self.url = url.rstrip("/").removesuffix("/v1")
        self.name: str | None = None
        """The model's name on the server. None until checked, and after a failure, since it may have restarted."""
        self._session, self._model, self._runtime, self._keys = session, model, runtime, keys
        self._key = key_in(runtime.api_key_variable, keys.variable)
        self._headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._replicas, self._requests = Replicas(), asyncio.Semaphore(runtime.concurrency)
        self.is_vllm, self._generated = False, dict[str, float]()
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
        if (ranks := sorted(self._generated)) != self._replicas.ranks:
            self._replicas = Replicas(ranks)
        self.name = entry.id

    async def post(self, route: str, body: Record, family: str, limits: RequestLimits) -> Any:
        if self.name is None:
            await self.check()
        body, replica = body | {"model": self.name}, self._replicas.replica_for(family)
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
        if not self.is_vllm:
            return {}
        timeout = aiohttp.ClientTimeout(total=min(self._runtime.request_seconds, SHORT_SECONDS))
        with suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with self._session.get(f"{self.url}/metrics", headers=self._headers, timeout=timeout) as response:
                response.raise_for_status()
                families = text_string_to_metric_families(await response.text())
                samples = (each for family in families for each in family.samples)
                counts = (each for each in samples if each.name == "vllm:generation_tokens_total")
                return {each.labels.get("engine", "0"): each.value for each in counts}
        return {}

    async def _call(self, route: str, body: Record | None = None, headers: dict[str, str] | None = None) -> Any:
        url, silence = self.url + route, None if body else min(self._runtime.request_seconds, SHORT_SECONDS)
        try:
            reply = await request_json(
                self._session, url, body, key=self._key, headers=headers, silence=silence, follows_redirects=True
            )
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
        section = self._model.parameter.rpartition(".")[0]
        if route == "/v1/completions" and ("chat" in cause or "max_completion_tokens" in cause):
            return "If this model can only chat, set policy.prompt to chat_api."
        return (
            f"Check {section}.max_tokens."
            if "max_tokens" in cause
            else f"Check {self._model.parameter} and its settings."
        )


def key_in(variable: str | None, parameter: str) -> str | None:
    if variable is not None and not os.environ.get(variable, "").strip():
        raise InputError(f"The environment variable named in {parameter} is not set. Export the key in it.")
    return variable and os.environ[variable].strip()


def validated(schema: type[Schema], reply: Record) -> Schema:
    try:
        return schema.model_validate(reply)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))
        raise TransientError(f"its reply has {first['input']!r:.60} at {location}: {first['msg']}") from None
