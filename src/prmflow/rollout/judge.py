"""An LLM judge: a chat model that names a solution's first wrong step."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from prmflow.config.annotation import Judge
from prmflow.config.runtime import Runtime
from prmflow.core.files import digest
from prmflow.core.problem import Problem
from prmflow.core.steps import after_thinking, strip_blank_lines
from prmflow.core.tree import End, Node, Rollout
from prmflow.inference.completions import ContextError, Engine, Request
from prmflow.inference.source import labeller_source
from prmflow.rollout.context import too_long
from prmflow.rollout.engines import LazyEngine
from prmflow.rollout.failures import FailedRequests
from prmflow.rollout.journal import Journal

PROMPT = """\
Check this solution, one step at a time.

Problem: {question}

{steps}

A step is wrong if it has a false statement, a miscalculation, or reasoning that does not follow from the problem and \
the steps before it. Keep your check short. End with one line: "First wrong step: N", with that step's number, or \
"First wrong step: none"."""

LONGER_CONTEXT = "Give the judge's server a longer context, or lower annotate.judge.max_tokens."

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

    def __init__(self, engine: Engine, journal: Journal, max_tokens: int) -> None:
        self._journal, self._max_tokens, self._failures = journal, max_tokens, FailedRequests("annotate.judge.model")
        self._complete = self._failures.watching(engine.complete)
        self.tokens = 0

    async def first_error(self, problem: Problem, steps: Node) -> int | None:
        if (reply := self._journal.get(problem, (steps, 0, False))) is None:
            try:
                [completion] = await self._complete(self._request(problem, steps))
            except ContextError as error:
                raise too_long(problem, error, LONGER_CONTEXT) from None
            self._failures.report(problem)
            end: End = "cut" if completion.finish == "length" else "finished"
            reply = Rollout(steps, (completion.text,), end, completion.tokens, self._journal.policy, 0)
            self._journal.add(problem, [reply])
        self.tokens += reply.tokens
        return read_verdict(reply.steps[0], len(steps)) if reply.end == "finished" else None

    def _request(self, problem: Problem, steps: Sequence[str]) -> Request:
        numbered = "\n".join(f"<step {number}> {strip_blank_lines(step)}" for number, step in enumerate(steps, start=1))
        return Request(
            prompt=PROMPT.format(question=problem.question, steps=numbered),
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
    return f"{judge.model}@{judge.revision}#{digest(PROMPT, judge.max_tokens)[:12]}"


@asynccontextmanager
async def open_judge(judge: Judge, runtime: Runtime, journals: Path | None = None) -> AsyncIterator[ChatJudge | None]:
    if judge.model is None or runtime.judge_url is None:
        yield None
        return

    async def connect() -> Engine:
        from prmflow.clients.endpoint import ParameterNames
        from prmflow.rollout.remote.engine import RemoteEngine

        own = runtime.model_copy(update={"urls": [runtime.judge_url], "api_key_variable": runtime.judge_key_variable})
        keys = ParameterNames("runtime.judge_url", "runtime.judge_key_variable")
        return await RemoteEngine.start(labeller_source(judge, "judge"), own, keys)

    engine = LazyEngine(connect)
    try:
        replies = Journal(journals, judge_identity(judge), judge.max_tokens, by_chat=True)
        yield ChatJudge(engine, replies, judge.max_tokens)
    finally:
        await engine.close()
