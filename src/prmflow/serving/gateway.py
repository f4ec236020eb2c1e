"""Answering OpenAI's chat completions: sample the operator's policy in rounds, score the replies, and select."""

import asyncio
import json
import math
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

import aiohttp
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from prmflow.core.completions import ABORTED, usual_ending
from prmflow.core.errors import InputError, without_credentials
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.core.steps import after_thinking
from prmflow.data.chat.messages import CUT_OFF, Part, read_messages
from prmflow.data.rows import UnusableRowError, normalize_name
from prmflow.domains.domain import Domain
from prmflow.domains.grading import stated_answer
from prmflow.evaluation.held_out import number_answers
from prmflow.model.servers.endpoint import RequestError, request_json
from prmflow.search.selection import Ballot, next_round, ranked
from prmflow.serving.host import Host, Unsplit
from prmflow.serving.schemas import Body, Message, Messages

SILENCE_SECONDS = 600
CLIENTS_FAULTS = (400, 404, 413, 422, 429)
"""The policy's statuses that are passed on. Any other failure is the operator's to mend."""
REFUSALS_OF_N = (400, 422, 500, 501)
"""The statuses of servers that give only one reply to a request. Their messages have nothing in common."""

OPENAI_FIELDS = (
    *("audio", "function_call", "functions", "logit_bias", "metadata", "moderation", "prediction", "prompt_cache_key"),
    *("response_format", "safety_identifier", "stop", "tool_choice", "user", "web_search_options"),
)
FREE_FORM = frozenset((*OPENAI_FIELDS, "chat_template_kwargs", "structured_outputs"))
"""Fields that are known to be harmless, though their names or contents may look like the operator's."""
OPERATORS_WORDS = re.compile(
    r"""(?<![a-z])(?:
        ur[li]|base|host|port|endpoint|proxy|region|provider|deployment|fallback|callback|header|path|extra|litellm
      | key|secret|password|credential|auth\w*|(?<=_)token$|aws|azure|vertex|config|list|mock|guardrail|log|cost|retries
      | template|kwarg|xarg|param|processor|priority
    )s?(?![a-z])""",
    re.VERBOSE,
)
"""Some proxies would take an address or a key from the body, and vLLM a template or its own settings."""
KEY = re.compile(r'"([^"]*+)": ')
PART_FIELDS = ("type", "text", "thinking", "id", "function")


@dataclass(eq=False)
class ChatError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    def to_record(self) -> Record:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


class StreamOptions(Body):
    include_usage: bool | None = None


class ChatRequest(Body):
    model_config = ConfigDict(extra="allow")

    model: str
    """One of the policy's, as in `/v1/models`."""
    messages: Messages
    tools: list[Message] | None = None
    temperature: float | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    """How many replies to return, best first."""
    best_of: Annotated[int, Field(ge=1)] | None = None
    """The most replies to sample. The default and the limit are the server's `--samples`."""
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @model_validator(mode="after")
    def has_no_field_of_the_operators(self) -> Self:
        extra = (self.model_extra or {}).items()
        if refused := sorted(name for name, value in extra if name not in FREE_FORM and _is_operators(name, value)):
            raise ValueError(
                f"{', '.join(refused)!r:.200} could set the policy's address, key or configuration. Leave that out."
            )
        return self

    def for_policy(self, count: int, drawn: int) -> Record:
        """Each round has a seed of its own, or it would repeat the first."""
        body = self.model_dump(exclude_none=True, exclude={"n", "best_of", "stream", "stream_options"})
        return body | ({"n": count} if count > 1 else {}) | ({} if self.seed is None else {"seed": self.seed + drawn})


def _is_operators(name: str, value: object) -> bool:
    field = json.dumps({name: value})
    return "://" in field or any(OPERATORS_WORDS.search(normalize_name(each)) for each in KEY.findall(field))


class Choice(BaseModel):
    model_config = ConfigDict(extra="allow")

    message: Message
    finish_reason: str | None = None

    @property
    def is_finished(self) -> bool:
        [message] = read_messages([self.readable])
        is_cut = usual_ending(self.finish_reason) in (*CUT_OFF, ABORTED)
        return not is_cut and bool(after_thinking(message.text).strip() or message.calls)

    @cached_property
    def readable(self) -> Message:
        """The message without the fields and parts that prmflow does not understand. The client gets it whole."""
        message: Message = {"role": "assistant"}
        for name, value in self.message.items():
            if isinstance(value, list) and not _is_readable(message | {name: value}):
                value = [part for part in map(_essentials, value) if _is_readable(message | {name: [part]})]
            if name != "role" and _is_readable(message | {name: value}):
                message[name] = value
        return message


def _essentials(part: object) -> object:
    return {name: part[name] for name in PART_FIELDS if name in part} if isinstance(part, dict) else part


def _is_readable(message: Message) -> bool:
    with suppress(UnusableRowError):
        return bool(read_messages([message]))
    return False


class ChatCompletion(BaseModel):
    model_config = ConfigDict(extra="allow")

    choices: Annotated[list[Choice], Field(min_length=1)]
    usage: dict[str, Any] | None = None


class Upstream:
    """The operator's policy."""

    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self._session, self._url, self._key = session, url, key

    async def models(self) -> Record:
        try:
            return await self._call("/models")
        except RequestError as error:
            raise self._explained(error) from None

    async def complete(self, body: Record) -> ChatCompletion | None:
        """None if the policy may have refused only because `body` asks for several replies."""
        try:
            return ChatCompletion.model_validate(await self._call("/chat/completions", body))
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
            refusal.headers = {"Retry-After": str(math.ceil(error.pause))}
        return refusal

    def _failure(self, status: int, what: str, detail: str) -> ChatError:
        """Only the operator is told the address and the detail."""
        note(f"warning: the policy at {self._url} {what}. {detail}")
        return ChatError(status, f"The policy {what}. See the server's log.", code="policy_failed")


@asynccontextmanager
async def open_upstream(url: str, key: str | None) -> AsyncIterator[Upstream]:
    # The policy has a queue of its own, which it manages better than a pool of connections would.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        policy = Upstream(session, base_url(url), key)
        with suppress(ChatError):  # It has warned. The policy may only be slower to start than this server.
            await policy.models()
        yield policy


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


@dataclass(frozen=True)
class Gateway:
    policy: Upstream
    domain: Domain
    samples: int
    selection: str

    async def complete(self, request: ChatRequest, host: Host) -> Record:
        wanted, limit = self._counts(request)
        rounds, choices, scores, votes = list[ChatCompletion](), list[Choice](), list[float | None](), list[Ballot]()
        # At temperature 0 vLLM refuses to give several replies.
        per_request = 1 if request.temperature == 0 else limit
        while (count := max(next_round(votes, limit, self.selection), wanted - len(choices))) > 0:
            count = min(count, per_request)
            if (completion := await self.policy.complete(request.for_policy(count, len(choices)))) is None:
                per_request = 1
                continue
            rounds.append(completion)
            new = completion.choices[:count]  # Some servers ignore `n`, and give one. The next round asks again.
            host.metrics.samples.inc(len(completion.choices))
            for kind in ("prompt", "completion"):
                host.metrics.tokens.labels(kind).inc((completion.usage or {}).get(f"{kind}_tokens") or 0)
            replies = [Unsplit.reply(request.messages, each.readable, request.tools, may_fail=True) for each in new]
            scored = await host.score(replies)
            scores += [each["score"] if each["steps"] else None for each in scored.results]
            choices += new
            votes = await asyncio.to_thread(_ballots, choices, scores, self.domain)
        host.metrics.samples_saved.inc(limit - len(choices))
        host.metrics.samples_unscored.inc(scores.count(None))

        best, usages = ranked(votes, self.selection)[:wanted], [each.usage for each in rounds if each.usage]
        return rounds[0].model_dump() | {
            "choices": [choices[place].model_dump() | {"index": index} for index, place in enumerate(best)],
            "usage": reduce(_total_usage, usages) if len(usages) == len(rounds) else None,
            "prmflow": {
                "version": scored.model.version,
                "samples": len(choices),
                "unscored": scores.count(None),
                "scores": [scores[place] for place in best],
            },
        }

    def _counts(self, request: ChatRequest) -> tuple[int, int]:
        """How many replies to return, and the most to sample."""
        wanted, limit = request.n or 1, request.best_of or self.samples
        for name, count, most in (("best_of", limit, self.samples), ("n", wanted, limit)):
            if count > most:
                raise ChatError(400, f"`{name}` is {count}, and at most {most} replies are sampled. Lower it.", name)
        # At temperature 0, every sample would be the same.
        return wanted, wanted if request.temperature == 0 else limit


def _ballots(choices: Sequence[Choice], scores: Sequence[float | None], domain: Domain) -> list[Ballot]:
    """A score is None unless the reply was read whole. If none was, they all weigh the same. May block."""
    is_blind = all(score is None for score in scores)
    voters = {index: each for index, each in enumerate(choices) if is_blind or scores[index] is not None}
    answers = _answers({index: each for index, each in voters.items() if each.is_finished}, domain)
    return [Ballot(answers.get(index), 1.0 if is_blind else score or 0.0) for index, score in enumerate(scores)]


def _answers(choices: dict[int, Choice], domain: Domain) -> dict[int, int]:
    """A reply stands for its tool calls, or else for its final answer, or else for its whole text."""
    messages = {index: read_messages([each.readable])[0] for index, each in choices.items()}
    texts = {index: after_thinking(message.text) for index, message in messages.items() if not message.calls}
    stated = {index: answer for index, text in texts.items() if (answer := stated_answer([text], domain))}
    numbers = number_answers(stated.values(), domain)
    keys: dict[int, object] = {index: numbers[answer] for index, answer in stated.items()}
    if 2 * len(stated) < len(texts):  # Where most state an answer, one that states none has failed at the task.
        keys = {index: " ".join(text.split()) for index, text in texts.items()} | keys
    keys |= {index: tuple(map(_call, message.calls)) for index, message in messages.items() if message.calls}
    distinct = list(dict.fromkeys(keys.values()))
    return {index: distinct.index(key) for index, key in keys.items()}


def _call(call: Part) -> tuple[str, str]:
    """The order and spacing of the arguments do not matter."""
    with suppress(ValueError):
        return call.tool, json.dumps(json.loads(call.text), sort_keys=True)
    return call.tool, call.text


def _total_usage(first: Record, second: Record) -> Record:
    """Adds every count, nested ones such as the reasoning tokens too."""
    total = dict(first)
    for name, count in second.items():
        if isinstance(count, dict):
            total[name] = _total_usage(total.get(name) or {}, count)
        elif isinstance(count, int | float):
            total[name] = (total.get(name) or 0) + count
    return total


def as_events(reply: Record, with_usage: bool) -> Iterator[str]:
    """A whole reply as server-sent events. Nothing can be sent earlier, since any sample might yet lose."""
    head = {name: value for name, value in reply.items() if name != "usage"} | {"object": "chat.completion.chunk"}
    chunks = []
    for choice in reply["choices"]:
        delta = {name: value for name, value in choice["message"].items() if value not in (None, [])}
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        start = {"index": choice["index"], "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        end = {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
        chunks += [head | {"choices": [start]}, head | {"choices": [end]}]
    if with_usage:
        chunks.append(head | {"choices": [], "usage": reply.get("usage")})
    yield from (f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
