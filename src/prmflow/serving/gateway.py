"""Answering a chat request: sample the operator's policy in rounds, score, and select."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from urllib.parse import urlsplit

import aiohttp
from pydantic import ValidationError

from prmflow.core.completions import ABORTED, usual_ending
from prmflow.core.errors import InputError, without_credentials
from prmflow.core.files import Record
from prmflow.core.progress import note
from prmflow.core.steps import after_thinking
from prmflow.data.chat.messages import CUT_OFF, Message, Part, read_messages
from prmflow.domains.domain import Domain
from prmflow.domains.grading import stated_answer
from prmflow.evaluation.held_out import number_answers
from prmflow.model.servers.endpoint import RequestError, request_json
from prmflow.search.selection import Ballot, next_round, ranked
from prmflow.serving.host import Host, Metrics, Unsplit
from prmflow.serving.openai_schemas import ChatCompletion, ChatError, ChatRequest, Choice, total_usage

SILENCE_SECONDS = 600
CLIENTS_FAULTS = (400, 404, 413, 422, 429)
"""The policy's statuses that are passed on. Any other failure is the operator's to mend."""
REFUSALS_OF_N = (400, 422, 500, 501)
"""The statuses of servers that give only one reply to a request. Their messages have nothing in common."""


def ballots(choices: Sequence[Choice], scores: Sequence[float | None], domain: Domain) -> list[Ballot]:
    """A score is None unless the reply was read whole. If none was, they all weigh the same. May block."""
    is_blind = all(score is None for score in scores)
    voters = {
        index: read_messages([choice.readable])[0]
        for index, (choice, score) in enumerate(zip(choices, scores, strict=True))
        if (is_blind or score is not None) and _is_finished(choice)
    }
    answers = _answers(voters, domain)
    return [Ballot(answers.get(index), 1.0 if is_blind else score or 0.0) for index, score in enumerate(scores)]


def _answers(messages: dict[int, Message], domain: Domain) -> dict[int, int]:
    """A reply stands for its tool calls, or else for its final answer, or else for its whole text."""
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


def _is_finished(choice: Choice) -> bool:
    [message] = read_messages([choice.readable])
    is_cut = usual_ending(choice.finish_reason) in (*CUT_OFF, ABORTED)
    return not is_cut and bool(after_thinking(message.text).strip() or message.calls)


class Upstream:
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
            refusal.headers["Retry-After"] = str(math.ceil(error.pause))
        return refusal

    def _failure(self, status: int, what: str, detail: str) -> ChatError:
        """Only the operator is told the address and the detail."""
        note(f"warning: the policy at {self._url} {what}. {detail}")
        return ChatError(status, f"The policy {what}. See the server's log.", code="policy_failed")


@asynccontextmanager
async def open_policy(url: str, key: str | None) -> AsyncIterator[Upstream]:
    # The policy has a queue of its own, which it manages better than a pool of connections would.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield Upstream(session, base_url(url), key)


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

    async def complete(self, request: ChatRequest, host: Host, metrics: Metrics) -> Record:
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
            _count_round(completion, metrics)
            replies = [Unsplit.reply(request.messages, each.readable, request.tools, may_fail=True) for each in new]
            scored = await host.score(replies)
            scores += [each["score"] if each["steps"] else None for each in scored.results]
            choices += new
            votes = await asyncio.to_thread(ballots, choices, scores, self.domain)
        metrics.samples_saved.inc(limit - len(choices))
        metrics.samples_unscored.inc(scores.count(None))

        best, usages = ranked(votes, self.selection)[:wanted], [each.usage for each in rounds if each.usage]
        return rounds[0].model_dump() | {
            "choices": [choices[place].model_dump() | {"index": index} for index, place in enumerate(best)],
            "usage": reduce(total_usage, usages) if len(usages) == len(rounds) else None,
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


def _count_round(completion: ChatCompletion, metrics: Metrics) -> None:
    metrics.samples.inc(len(completion.choices))
    for kind in ("prompt", "completion"):
        metrics.tokens.labels(kind).inc((completion.usage or {}).get(f"{kind}_tokens") or 0)
