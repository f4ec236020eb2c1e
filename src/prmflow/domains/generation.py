"""Turning an engine's completions into steps, either as written or as alternating thoughts and expressions."""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from prmflow.config.sampling import Policy
from prmflow.core.files import digest
from prmflow.core.problem import Problem
from prmflow.core.steps import EXPRESSION, THOUGHT, after_thinking, awaited_mark
from prmflow.core.tree import ROOT, End, Node, Rollout
from prmflow.inference.completions import Complete, Completion, Request

if TYPE_CHECKING:
    from prmflow.domains.prompt import Prompt

Role = Literal["thought", "expression"]
NEXT_PROBLEM = "\nProblem:"


class Generation(NamedTuple):
    steps: tuple[str, ...]
    end: End
    tokens: int
    stopped_at: str | None = None
    """The answer that ended it, where the policy wrote on or might have."""


class StepGenerator:
    def __init__(self, policy: Policy, prompt: "Prompt", complete: Complete) -> None:
        self._policy, self._prompt, self._complete = policy, prompt, complete

    async def generate(self, problem: Problem, start: Node, visits: range, one_step: bool) -> list[Generation]:
        request = self._request(problem, start, visits, one_step)
        opening = "" if start else self._prompt.opening
        if not one_step:
            return [self._solution(start, opening, each) for each in await self._complete(request)]
        completions = await self._complete(replace(request, stop=self._step_stop(opening)))
        requests = (replace(request, n=1, seed=request.seed + index) for index in range(request.n))
        return await asyncio.gather(
            *(self._step(own, start, opening, each) for own, each in zip(requests, completions, strict=True))
        )

    def as_it_ends_now(self, stored: Rollout) -> Rollout | None:
        """A stored sample under today's `extract`. None if it was stopped at what no longer counts as an answer."""
        if self._prompt.is_chat and not stored.one_step and self._policy.steps != "thought_expression":
            return stored
        steps = self._prompt.split("".join(stored.steps), stored.start)
        if not self._prompt.states_answer(stored.start + steps):
            return stored if stored.answer is None else None
        is_over = stored.end == "step" or (not self._prompt.is_chat and "".join(steps).endswith("\n"))
        return replace(stored, steps=steps, end="finished" if is_over else stored.end)

    def _request(self, problem: Problem, start: Node, visits: range, one_step: bool) -> Request:
        return Request(
            prompt=self._prompt.render(problem.question, start),
            add_special_tokens=not self._prompt.is_chat,  # A chat template has written its own.
            n=len(visits),
            # Sample i gets seed + i, so a visit's seed is the same however the visits are grouped into requests.
            seed=seed_of(self._policy.seed, problem.id, start, one_step) + visits.start,
            max_tokens=self._policy.max_tokens,
            temperature=self._policy.temperature,
            top_p=self._policy.top_p,
            stop=self._prompt.stop,
            family=problem.id,
            is_message=self._policy.prompt == "chat_api",
            bare_prompt=self._prompt.render(problem.question, ROOT),
        )

    def _solution(self, start: Node, opening: str, completion: Completion) -> Generation:
        steps = self._prompt.split(opening + completion.text, start)
        # After worked examples the answer's line is the end, whatever the model went on to write.
        has_answer_line = "".join(steps).endswith("\n") and self._prompt.states_answer(start + steps)
        is_cut = completion.finish == "length" and (self._prompt.is_chat or not has_answer_line)
        if is_cut:
            return Generation(steps, "cut", completion.tokens)
        rest = (opening + completion.text).removeprefix("".join(steps))
        wrote_on = completion.finish == "length" or ("\n" + rest).partition(NEXT_PROBLEM)[0].strip()
        return Generation(
            steps, "finished", completion.tokens, self._prompt.answer(start + steps) if wrote_on else None
        )

    async def _step(self, request: Request, start: Node, opening: str, last: Completion) -> Generation:
        """Samples until a step is complete. The first stop may come after a blank line, inside hidden thinking, or
        before the line that shows where a pattern begins the next step."""
        text, tokens = last.text, last.tokens
        while True:
            steps = self._prompt.split(opening + text, start)
            if len(steps) > 1:
                answer = self._prompt.answer(start + steps[:1])
                return Generation(steps[:1], "step" if answer is None else "finished", tokens, answer)
            is_over = any(stop in "\n" + text for stop in self._prompt.stop)
            if last.finish != "stop_string" or is_over:
                return self._solution(start, opening, Completion(text, tokens, last.finish))
            if (answer := self._prompt.answer(start + steps)) is not None:
                return Generation(steps, "finished", tokens, answer)
            shown = after_thinking(opening + text) if self._policy.thinking == "hidden" else text
            if shown.strip() and self._policy.steps not in ("pattern", "turn"):
                return Generation(steps, "step", tokens)
            if tokens >= request.max_tokens:
                return Generation(steps, "cut", tokens)
            more = replace(request, prompt=request.prompt + text, max_tokens=request.max_tokens - tokens)
            [last] = await self._complete(
                replace(more, seed=seed_of(request.seed, text), stop=self._step_stop(opening + text))
            )
            text, tokens = text + last.text, tokens + last.tokens

    def _step_stop(self, text: str) -> tuple[str, ...]:
        mark = awaited_mark(text) if self._policy.thinking == "hidden" else None
        return (mark or self._prompt.separator,)


class ThoughtExpressionGenerator(StepGenerator):
    """The two roles of Ma et al. (2024): a thought says what to do next, and an expression does it."""

    async def generate(self, problem: Problem, start: Node, visits: range, one_step: bool) -> list[Generation]:
        requests = (self._request(problem, start, range(visit, visit + 1), one_step) for visit in visits)
        return await asyncio.gather(*(self._by_turns(request, problem, start, one_step) for request in requests))

    async def _by_turns(self, request: Request, problem: Problem, start: Node, one_step: bool) -> Generation:
        steps: tuple[str, ...] = ()
        tokens = 0
        while True:
            step = ""
            for role, lead, temperature in self._roles():
                if tokens >= request.max_tokens:
                    return Generation((*steps, step) if step else steps, "cut", tokens)
                prompt = self._prompt.render(problem.question, (*start, *steps, step + lead), role)
                [line] = await self._complete(
                    replace(
                        request,
                        prompt=prompt,
                        seed=seed_of(request.seed, len(steps), role),
                        max_tokens=request.max_tokens - tokens,
                        temperature=temperature,
                        stop=("\n",),
                    )
                )
                step, tokens = f"{step}{lead} {line.text.strip()}\n", tokens + line.tokens
                if line.finish == "length":
                    return Generation((*steps, step), "cut", tokens)
            steps += (step,)
            if (answer := self._prompt.answer(start + steps)) is not None or not line.text.strip():
                return Generation(steps, "finished", tokens, answer)
            if one_step:
                return Generation(steps, "step", tokens)

    def _roles(self) -> list[tuple[Role, str, float]]:
        policy = self._policy
        return [("thought", THOUGHT, policy.temperature), ("expression", EXPRESSION, policy.expression_temperature)]


def seed_of(*parts: object) -> int:
    return int(digest(*parts), 16) >> 2
