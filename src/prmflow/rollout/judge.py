"""An LLM judge: a chat model that names a solution's first wrong step."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

from prmflow.clients.limits import RequestLimits
from prmflow.config.annotation import Judge
from prmflow.config.runtime import Runtime
from prmflow.core.files import digest
from prmflow.core.problem import Problem
from prmflow.core.steps import after_thinking
from prmflow.core.tree import End, Node, Rollout
from prmflow.inference.completions import Completion, ContextError, Engine, Request
from prmflow.inference.source import labeller_source
from prmflow.rollout.context import too_long
from prmflow.rollout.engines import LazyEngine
from prmflow.rollout.failures import FailedRequests
from prmflow.rollout.journal import Journal
from prmflow.rollout.judge_prompts import CONVERSATION_PROMPT, PROMPT, is_conversation, judge_prompt

LONGER_CONTEXT = "Give the judge's server a longer context, or lower annotate.judge.max_tokens."
MINUTES_QUEUED = 2
"""How many minutes' requests may be under way. A retry waits behind them, and has only runtime.retry_seconds."""

# A judge may quote the step's arithmetic in place of its number.
VERDICT = re.compile(r"(?i)first wrong step(?: is)?\W*(?:step\W*)?(\d{1,6}|none)\b(?! ?[-+*/=x] ?\d|\.\d)")


def read_verdict(reply: str, steps: int) -> int | None:
    """The index of the first wrong step, -1 if there is none, or None if the reply names no valid step."""
    if not (verdicts := VERDICT.findall(after_thinking(reply))):
        return None
    if verdicts[-1].lower() == "none":
        return -1
    return int(verdicts[-1]) - 1 if 1 <= int(verdicts[-1]) <= steps else None


class ChatJudge:
    """Asks a chat model for verdicts. Replies are stored in a journal, keyed by the steps that were judged."""

    def __init__(self, engine: Engine, params: Judge, journals: Path | None, limits: RequestLimits) -> None:
        self.identity, self.limits, self.tokens = judge_identity(params), limits, 0
        self._max_tokens, self._failures = params.max_tokens, FailedRequests("annotate.judge.model")
        self._complete = self._failures.watching(engine.complete)
        self._solutions, self._conversations = (
            Journal(journals, identity, params.max_tokens, by_chat=True) for identity in reply_identities(params)
        )
        self._first_request, self._has_answered = asyncio.Lock(), False
        self._queue = asyncio.Semaphore(MINUTES_QUEUED * limits.per_minute) if limits.per_minute else nullcontext()

    def has_reply(self, problem: Problem, steps: Node) -> bool:
        return self._journal(problem, steps).get(problem, (steps, 0, False)) is not None

    async def first_error(self, problem: Problem, steps: Node) -> int | None:
        journal = self._journal(problem, steps)
        if (reply := journal.get(problem, (steps, 0, False))) is None:
            try:
                [completion] = await self._send(self._request(problem, steps))
            except ContextError as error:
                raise ContextError(str(too_long(problem, error, LONGER_CONTEXT))) from None
            self._failures.report(problem)
            end: End = "cut" if completion.finish == "length" else "finished"
            reply = Rollout(steps, (completion.text,), end, completion.tokens, journal.policy, 0)
            journal.add(problem, [reply])
        self.tokens += reply.tokens
        return read_verdict(reply.steps[0], len(steps)) if reply.end == "finished" else None

    async def _send(self, request: Request) -> list[Completion]:
        """With a budget, the first request goes alone. A hosted model may refuse a field that all of them have."""
        async with self._first_request:
            if self.limits.budget is not None and not self._has_answered:
                completions, self._has_answered = await self._complete(request), True
                return completions
        async with self._queue:
            return await self._complete(request)

    def _journal(self, problem: Problem, steps: Node) -> Journal:
        return self._conversations if is_conversation(problem.question, steps) else self._solutions

    def _request(self, problem: Problem, steps: Sequence[str]) -> Request:
        return Request(
            prompt=judge_prompt(problem.question, steps),
            add_special_tokens=False,
            n=1,
            seed=0,
            max_tokens=self._max_tokens,
            temperature=0,
            top_p=1,
            stop=(),
            family=problem.id,
            is_message=True,
            any_temperature=True,
        )


def judge_identity(judge: Judge) -> str:
    return _identity(judge, PROMPT + CONVERSATION_PROMPT)


def reply_identities(judge: Judge) -> list[str]:
    """What the judge's replies are stored under: those on solutions, and those on conversations."""
    return [_identity(judge, prompt) for prompt in (PROMPT, CONVERSATION_PROMPT)]


def _identity(judge: Judge, prompt: str) -> str:
    return f"{judge.model}@{judge.revision}#{digest(prompt, judge.max_tokens)[:12]}"


@asynccontextmanager
async def open_judge(judge: Judge, runtime: Runtime, journals: Path | None = None) -> AsyncIterator[ChatJudge | None]:
    if judge.model is None or runtime.judge_url is None:
        yield None
        return
    limits = RequestLimits(runtime.judge_requests_per_minute, judge.max_requests)

    async def connect() -> Engine:
        from prmflow.clients.endpoint import ParameterNames
        from prmflow.rollout.remote.engine import RemoteEngine

        own = runtime.model_copy(update={"urls": [runtime.judge_url], "api_key_variable": runtime.judge_key_variable})
        keys = ParameterNames("runtime.judge_url", "runtime.judge_key_variable")
        return await RemoteEngine.start(labeller_source(judge, "judge"), own, keys, limits=limits)

    engine = LazyEngine(connect)
    try:
        yield ChatJudge(engine, judge, journals, limits)
    finally:
        await engine.close()
