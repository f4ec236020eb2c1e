"""The text around a question, and the split of a solution into steps."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from prmflow.config.sampling import Policy
from prmflow.core.splitter import Splitter
from prmflow.core.steps import EXPRESSION, THOUGHT, opening_mark
from prmflow.core.tree import ROOT, Node
from prmflow.domains.chat_template import ChatFormat, ChatTemplate
from prmflow.domains.generation import NEXT_PROBLEM, Role, StepGenerator, ThoughtExpressionGenerator
from prmflow.domains.grading import stated_answer
from prmflow.inference.completions import Complete

if TYPE_CHECKING:
    from prmflow.domains.domain import Domain

QUESTION, ROLE = "<the question>", "<the role>"


class Prompt:
    def __init__(self, policy: Policy, domain: "Domain") -> None:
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

    def generator(self, complete: Complete) -> StepGenerator:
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
        text = {"few_shot": self._few_shot, "chat": self._chat, "chat_api": self._message}[self._policy.prompt]()
        before, _, after = text.partition(QUESTION)
        opening = opening_mark(after)
        return before, after.removesuffix(opening), opening

    def _examples(self) -> str:
        if self._policy.steps == "thought_expression":
            worked = [
                (question, [f"{THOUGHT} {thought}\n{EXPRESSION} {expression}" for thought, expression in steps])
                for question, steps in self._domain.thought_examples
            ]
        else:
            worked = [(question, list(steps)) for question, steps in self._domain.examples]
        return "".join(
            f"Problem: {question}\nSolution:\n{self.separator.join(steps)}\n\n" for question, steps in worked
        )

    def _few_shot(self) -> str:
        # The role comes after the examples, so that both roles share their cache.
        role = f"{ROLE}\n\n" if self._policy.steps == "thought_expression" else ""
        return f"{self._examples()}{role}Problem: {QUESTION}\nSolution:\n"

    def _message(self) -> str:
        if self._policy.steps == "thought_expression":
            return self._few_shot()
        return f"{QUESTION}\n\n{self._policy.instruction or self._domain.instruction}"

    def _chat(self) -> str:
        return self._template.prompt(self._message()) + (self._template.answer_channel if self.begins_reply else "")

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._policy)
