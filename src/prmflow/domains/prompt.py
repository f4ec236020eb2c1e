"""The text around a question, and turning an engine's completions into steps."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from prmflow.config.data_stages import PolicyParams
from prmflow.core.completions import Complete, Completion, Request
from prmflow.core.files import digest
from prmflow.core.problem import Problem
from prmflow.core.splitter import Splitter
from prmflow.core.steps import EXPRESSION, THOUGHT, after_thinking, awaited_mark, opening_mark
from prmflow.core.tree import ROOT, End, Node, Rollout
from prmflow.data.rows import Grader
from prmflow.domains.chat_template import ChatFormat, ChatTemplate
from prmflow.domains.grading import stated_answer

Role = Literal["thought", "expression"]
NEXT_PROBLEM = "\nProblem:"

QUESTION, ROLE = "<the question>", "<the role>"


class Subject(Grader, Protocol):
    """The parts of a domain that a prompt is made from. `Domain` explains each."""

    instruction: str
    examples: Sequence[tuple[str, Sequence[str]]]
    thought_examples: Sequence[tuple[str, Sequence[tuple[str, str]]]]


class Prompt:
    def __init__(self, policy: PolicyParams, domain: Subject) -> None:
        self._policy, self._domain = policy, domain
        self.separator = "\n\n" if policy.steps == "paragraph" else "\n"

    @property
    def is_chat(self) -> bool:
        return self._policy.prompt != "few_shot"

    @property
    def chat_format(self) -> ChatFormat:
        policy = self._policy
        return self._template.format if policy.prompt == "chat" else ChatFormat(options=policy.chat_template_kwargs)

    @property
    def begins_reply(self) -> bool:
        """Whether the first words of the reply are written for the model."""
        return self._policy.steps == "thought_expression"

    @property
    def stop(self) -> tuple[str, ...]:
        """Stop strings. A chat model needs none, but a few-shot one would go on to invent the next problem."""
        if self.is_chat:
            return ()
        return (NEXT_PROBLEM,) if self._policy.steps == "paragraph" else (NEXT_PROBLEM, "\n\n")

    def generator(self, complete: Complete) -> "StepGenerator":
        """The generator that samples steps under this prompt."""
        kind = ThoughtExpressionGenerator if self._policy.steps == "thought_expression" else StepGenerator
        return kind(self._policy, self, complete)

    @property
    def preamble(self) -> str:
        """What every prompt begins with."""
        return self._frame[0].partition(ROLE)[0]

    @property
    def opening(self) -> str:
        """The `<think>` that some chat templates write for the model. It is kept as part of the solution."""
        return self._frame[2]

    def render(self, question: str, start: Node, role: Role = "thought") -> str:
        """The prompt, ending inside the solution right after `start`, so that the model continues from there."""
        instruction = self._policy.thought_prompt if role == "thought" else self._policy.expression_prompt
        before, after, opening = (part.replace(ROLE, instruction) for part in self._frame)
        return before + question + after + ("".join(start) or opening)

    def split(self, text: str, start: Node = ROOT) -> tuple[str, ...]:
        """The steps of what the model wrote after `start`."""
        if self.is_chat:
            return self.steps_of(text)
        steps = self.steps_of(("\n" + text).partition(NEXT_PROBLEM)[0][1:])
        counts = range(1, len(steps) + 1)
        return steps[: next((count for count in counts if self.states_answer(start + steps[:count])), None)]

    def steps_of(self, solution: str) -> tuple[str, ...]:
        return self.splitter(solution)

    @cached_property
    def splitter(self) -> Splitter:
        policy = self._policy
        return Splitter(policy.steps, policy.step_pattern if policy.steps == "pattern" else None, policy.thinking)

    def answer(self, steps: Sequence[str]) -> str | None:
        return stated_answer(steps, self._domain)

    def states_answer(self, steps: Sequence[str]) -> bool:
        return self.answer(steps) is not None

    @cached_property
    def _frame(self) -> tuple[str, str, str]:
        """The prompt's text before and after the question, and then `opening`."""
        policy, has_roles = self._policy, self._policy.steps == "thought_expression"
        if has_roles or not self.is_chat:
            # The role comes after the examples, so that both roles share their cache.
            role = f"{ROLE}\n\n" if has_roles else ""
            text = f"{self._examples()}{role}Problem: {QUESTION}\nSolution:\n"
        else:
            text = f"{QUESTION}\n\n{policy.instruction or self._domain.instruction}"
        if policy.prompt == "chat":
            text = self._template.prompt(text) + (self._template.answer_channel if self.begins_reply else "")
        before, _, after = text.partition(QUESTION)
        opening = opening_mark(after)
        return before, after.removesuffix(opening), opening

    def _examples(self) -> str:
        worked = self._domain.examples
        if self._policy.steps == "thought_expression":
            worked = [
                (question, [f"{THOUGHT} {thought}\n{EXPRESSION} {expression}" for thought, expression in steps])
                for question, steps in self._domain.thought_examples
            ]
        return "".join(f"Problem: {asked}\nSolution:\n{self.separator.join(steps)}\n\n" for asked, steps in worked)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._policy)


class Generation(NamedTuple):
    steps: tuple[str, ...]
    end: End
    tokens: int
    stopped_at: str | None = None
    """The answer that ended it, where the policy wrote on or might have."""


class StepGenerator:
    def __init__(self, policy: PolicyParams, prompt: Prompt, complete: Complete) -> None:
        self._policy, self._prompt, self._complete = policy, prompt, complete

    async def generate(self, problem: Problem, start: Node, visits: range, one_step: bool) -> list[Generation]:
        request = self._request(problem, start, visits, one_step)
        opening = "" if start else self._prompt.opening
        if not one_step:
            return [self._solution(start, opening, each) for each in await self._complete(request)]
        completions = await self._complete(replace(request, stop=self._step_stop(opening)))
        begun = zip(request.one_by_one(), completions, strict=True)
        return await asyncio.gather(*(self._step(own, start, opening, each) for own, each in begun))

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
        if completion.finish == "length" and (self._prompt.is_chat or not has_answer_line):
            return Generation(steps, "cut", completion.tokens)
        rest = (opening + completion.text).removeprefix("".join(steps))
        wrote_on = completion.finish == "length" or ("\n" + rest).partition(NEXT_PROBLEM)[0].strip()
        stopped_at = self._prompt.answer(start + steps) if wrote_on else None
        return Generation(steps, "finished", completion.tokens, stopped_at)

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
            seed, stop = seed_of(request.seed, text), self._step_stop(opening + text)
            [last] = await self._complete(replace(more, seed=seed, stop=stop))
            text, tokens = text + last.text, tokens + last.tokens

    def _step_stop(self, text: str) -> tuple[str, ...]:
        mark = awaited_mark(text) if self._policy.thinking == "hidden" else None
        return (mark or self._prompt.separator,)


class ThoughtExpressionGenerator(StepGenerator):
    """The two roles of Ma et al. (2024): a thought says what to do next, and an expression does it."""

    async def generate(self, problem: Problem, start: Node, visits: range, one_step: bool) -> list[Generation]:
        requests = self._request(problem, start, visits, one_step).one_by_one()
        return await asyncio.gather(*(self._by_turns(request, problem, start, one_step) for request in requests))

    async def _by_turns(self, request: Request, problem: Problem, start: Node, one_step: bool) -> Generation:
        roles: list[tuple[Role, str, float]] = [
            ("thought", THOUGHT, self._policy.temperature),
            ("expression", EXPRESSION, self._policy.expression_temperature),
        ]
        steps, tokens = ROOT, 0
        while True:
            step = ""
            for role, lead, temperature in roles:
                if tokens >= request.max_tokens:
                    return Generation((*steps, step) if step else steps, "cut", tokens)
                prompt = self._prompt.render(problem.question, (*start, *steps, step + lead), role)
                seed, left = seed_of(request.seed, len(steps), role), request.max_tokens - tokens
                [line] = await self._complete(
                    replace(request, prompt=prompt, seed=seed, max_tokens=left, temperature=temperature, stop=("\n",))
                )
                step, tokens = f"{step}{lead} {line.text.strip()}\n", tokens + line.tokens
                if line.finish == "length":
                    return Generation((*steps, step), "cut", tokens)
            steps += (step,)
            if (answer := self._prompt.answer(start + steps)) is not None or not line.text.strip():
                return Generation(steps, "finished", tokens, answer)
            if one_step:
                return Generation(steps, "step", tokens)


def seed_of(*parts: object) -> int:
    return int(digest(*parts), 16) >> 2
