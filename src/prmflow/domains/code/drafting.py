"""Sampling programs: the prompt ends inside a code block, and a step is a statement."""

import asyncio
import re
from dataclasses import replace
from functools import cached_property

from prmflow.config.hub import policy_source
from prmflow.core.completions import Complete, Completion, Request
from prmflow.core.problem import Problem
from prmflow.core.splitter import FENCE, Splitter, starter, statement_ends
from prmflow.core.steps import after_thinking
from prmflow.core.tree import Node, Rollout
from prmflow.domains.prompt import NEXT_PROBLEM, Generation, Prompt, Role, StepGenerator, seed_of

OPENING = f"{FENCE}python\n"
# A program is over where its block is, or where the model goes on to try it out.
ENDINGS = (f"\n{FENCE}", "\nprint(", "\nassert ", "\nif __name__", "\n# Test", "\n# Example", NEXT_PROBLEM)
ENDING = re.compile("|".join(map(re.escape, ENDINGS)))

# Short and bare, so that a small policy spends no tokens on comments. None is a task of MBPP or HumanEval.
EXAMPLES = [
    (
        "Write a function to tell how many full crates a number of bottles fills, and how many are left over.\n"
        "Signature: pack_bottles(bottles, crate_size)",
        ["def pack_bottles(bottles, crate_size):", "    return bottles // crate_size, bottles % crate_size"],
    ),
    (
        "Write a function to find the longest streak of rainy days in a list of rainfall readings.\n"
        "Signature: rainy_streak(readings)",
        [
            "def rainy_streak(readings):",
            "    best = streak = 0",
            "    for reading in readings:",
            "        streak = streak + 1 if reading > 0 else 0",
            "        best = max(best, streak)",
            "    return best",
        ],
    ),
]


class CodePrompt(Prompt):
    @property
    def begins_reply(self) -> bool:
        return True

    @property
    def stop(self) -> tuple[str, ...]:
        return ENDINGS

    def generator(self, complete: Complete) -> StepGenerator:
        return CodeGenerator(self._policy, self, complete)

    def render(self, question: str, start: Node, role: Role = "thought") -> str:
        before, after, _ = self._frame
        if self._policy.prompt == "chat_api":
            return before + question + after
        head = starter(question)
        return before + ("Complete the function." if head else question) + after + OPENING + head + "".join(start)

    @cached_property
    def splitter(self) -> Splitter:
        return Splitter("statement")

    @cached_property
    def joins_indentation(self) -> bool:
        """Whether a line break and the indentation after it are one token. After a line break by itself, such a
        model has only ever seen unindented lines, and would end the function."""
        from transformers import AutoTokenizer

        tokenizer = policy_source(self._policy).load(AutoTokenizer)
        line, both = (tokenizer.encode(text, add_special_tokens=False) for text in ("if a:\n", "if a:\n    b"))
        return bool(both[: len(line)] != line)

    def _examples(self) -> str:
        return "".join(
            f"Problem: {question}\nSolution:\n{OPENING}" + "\n".join([*steps, FENCE, "\n"])
            for question, steps in self._domain.examples
        )


class CodeGenerator(StepGenerator):
    _prompt: CodePrompt

    async def generate(self, problem: Problem, start: Node, visits: range, one_step: bool) -> list[Generation]:
        request = self._request(problem, start, visits, one_step)
        if request.is_message:
            replies = await self._complete(request)
            return [self._program(after_thinking(each.text), each) for each in replies]
        if one_step:
            requests = (replace(request, n=1, seed=request.seed + index) for index in range(request.n))
            return await asyncio.gather(*map(self._statement, requests))
        if self._prompt.joins_indentation:
            request = replace(request, prompt=request.prompt.rstrip("\n"))
        return [self._program(self._new_lines(request, each.text), each) for each in await self._complete(request)]

    def as_it_ends_now(self, stored: Rollout) -> Rollout:
        """Where a program ends does not depend on `extract`."""
        return stored

    def _program(self, text: str, completion: Completion) -> Generation:
        code, *rest = [text] if self._policy.prompt == "chat_api" else _up_to_ending(text)
        is_cut = completion.finish == "length" and not rest
        return Generation(self._prompt.steps_of(code), "cut" if is_cut else "finished", completion.tokens)

    async def _statement(self, request: Request) -> Generation:
        """Samples line by line until a statement is complete. At the program's end there is no step."""
        text, tokens = "", 0
        while True:
            left = replace(request, max_tokens=request.max_tokens - tokens, seed=seed_of(request.seed, tokens))
            line = await self._line(replace(left, prompt=request.prompt + text))
            text, tokens = text + line.text, tokens + line.tokens
            code, *rest = _up_to_ending(text)
            if ends := statement_ends(code):
                return Generation((code[: ends[0]],), "step", tokens)
            if rest or line.finish != "stop_string" or tokens >= request.max_tokens:
                finish = "length" if line.finish == "stop_string" else line.finish
                return self._program(text, Completion(text, tokens, finish))

    async def _line(self, request: Request) -> Completion:
        request = replace(request, stop=("\n",))
        if not self._prompt.joins_indentation:
            [line] = await self._complete(request)
            return line
        # The token that holds the line break would be taken for the stop, and cut. So it is drawn by itself.
        request = replace(request, prompt=request.prompt.rstrip("\n"))
        [first] = await self._complete(replace(request, max_tokens=1, stop=()))
        if first.finish != "length" or request.max_tokens == 1:
            return replace(first, text="")
        prompt, seed = request.prompt + first.text, seed_of(request.seed)
        [rest] = await self._complete(replace(request, prompt=prompt, max_tokens=request.max_tokens - 1, seed=seed))
        return Completion(self._new_lines(request, first.text + rest.text), 1 + rest.tokens, rest.finish)

    def _new_lines(self, request: Request, text: str) -> str:
        """If the prompt's last line break was stripped, drops the text up to the first one: that step was whole."""
        return text if request.prompt.endswith("\n") else text.partition("\n")[2]


def _up_to_ending(text: str) -> list[str]:
    """The code, and then what follows its end if that was reached."""
    ending = ENDING.search("\n" + text)
    return [text[: ending.start()], text[ending.start() :]] if ending else [text]
