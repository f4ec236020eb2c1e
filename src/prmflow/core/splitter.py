"""The rules that cut a response into steps, such as sentences or statements. A model saves the one it learnt from."""

import ast
import math
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache
from threading import Lock

from prmflow.core.steps import (
    MAX_STEPS,
    THOUGHT,
    after_thinking,
    begins_with_mark,
    cut,
    split_after,
    split_into_spans,
    without_mark,
    without_thinking,
)

TURN = "turn"

MAX_WORDS = 50
"""A longer sentence is cut between words, or leaving out the full stops would hide an error."""
MAX_FORMULA = 400
"""In characters. An opening mark that is not closed within these begins no formula."""

# A fenced block is never cut, and a line such as `---` stays with the step before it.
PARAGRAPH_END = re.compile(
    r"""(?m:^)[ \t]*+(?P<fence>`{3,}+|~{3,}+)[^`\n]*+\n(?s:.*?)(?:(?m:^)[ \t]*+(?P=fence)|\Z)
      | \n(?:[ \t]*+\n)++(?![ \t]*+[-*_]{3,}+[ \t]*+(?:\n|\Z))""",
    re.VERBOSE,
)

SENTENCE_END = re.compile(
    rf"""
    (?P<unbroken>
        \\\[(?s:.{{,{MAX_FORMULA}}}?)\\\] | \$\$(?s:.{{,{MAX_FORMULA}}}?)\$\$
      | \b(?:Mrs?|Ms|Dr|St|vs|e\.g|i\.e|[ap]\.m)\.
      | (?m:^)[ \t]*+\d{{1,2}}\.(?=[ \t])   # The number of an item in a list.
      | :\s++                               # A colon leads on to what follows, also on the next line.
    )
    | (?:[.?]|(?<![\d)])!)["')*]*+(?=[ \t]++[\w$(\\*"\#])   # After a number, `!` is a factorial.
    | [\N{{IDEOGRAPHIC FULL STOP}}\N{{FULLWIDTH QUESTION MARK}}\N{{FULLWIDTH EXCLAMATION MARK}}](?!\n)
    | \n(?:[ \t]*+\n)*+
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Splitter:
    steps: str = "line"
    """A value of `policy.steps`, or `statement` for a Python program."""
    pattern: str | None = None
    thinking: str = "scored"
    cuts_overlong: bool = False
    """Whether an overlong step is cut into sentences, which labels that go by the rule alone may not fit."""

    def __call__(self, response: str) -> tuple[str, ...]:
        steps = self._by_rule(without_mark(response))
        if not self.cuts_overlong or self.steps == TURN:
            return tuple(steps)
        groups = (split_sentences(step) if len(step.split()) > MAX_WORDS else [step] for step in steps)
        parts = self._folded([part for group in groups for part in group])
        return tuple(parts if len(parts) <= MAX_STEPS else steps)

    def _by_rule(self, response: str) -> list[str]:
        if self.steps == "statement":
            return statements(code_in(response))
        if self.steps == TURN:
            return cut(response, [])
        text = response.rstrip(" \t")
        if pattern := f"(?m)^{THOUGHT}" if self.steps == "thought_expression" else self.pattern:
            steps = cut(text, [match.start() for match in re.finditer(pattern, text)])
        elif self.steps == "paragraph":
            steps = cut(text, [match.end() for match in PARAGRAPH_END.finditer(text) if not match["fence"]])
        else:
            steps = split_sentences(text) if self.steps == "sentence" else split_after(text, "\n")
        return self._folded(steps)

    def _folded(self, steps: list[str]) -> list[str]:
        """Makes hidden thinking part of the first step after it, so that it is never probed or scored by itself."""
        if self.thinking != "hidden" or not steps:
            return steps
        first = next((index for index, rest in enumerate(without_thinking(steps)) if rest.strip()), len(steps))
        return ["".join(steps[: first + 1]), *steps[first + 1 :]]


BY_LINE, BY_TURN = Splitter(), Splitter(TURN)


def split_sentences(text: str) -> list[str]:
    """A line's end ends a sentence too. They join to the text, less any spaces at its end."""
    text, sentences = text.rstrip(" \t"), []
    for sentence in cut(text, [match.end() for match in SENTENCE_END.finditer(text) if not match["unbroken"]]):
        words = len(sentence.split())
        if words <= MAX_WORDS:
            sentences.append(sentence)
        else:
            sentences += split_into_spans(sentence, math.ceil(words / math.ceil(words / MAX_WORDS)))
    return sentences


FENCE = "```"
EMPTY_BODY = " " * 16 + "pass\n"
FENCED = re.compile(rf"^([ \t]*){FENCE}[ \t]*(\S*)[^\n]*\n(.*?)(?:^\1{FENCE}|\Z)", re.MULTILINE | re.DOTALL)
# The tags by themselves, and not inside a string of the program.
THINKING = re.compile(r"^\s?<think>|^</think>|</?think>[ \t]*(?:$|```)", re.MULTILINE)
PYTHON_NAMES = ("", "py", "python", "python3")
DEFINITION = re.compile(r"^(?:async def|def|class) (\w+)", re.MULTILINE)
PIECE = re.compile(
    r"""(?P<comment>\#[^\n]*)
      | (?P<long>\"{3}|'{3})(?:\\.|.)*?(?:(?P=long)|\Z)
      | (?P<short>["'])(?:\\.|(?!(?P=short))[^\n])*+(?P=short)?
      | (?P<opening>[(\[{]) | (?P<closing>[)\]}])
      | (?P<end>\n(?:[ \t]*\n)*)
      | \\\n | \w+ | \S""",
    re.DOTALL | re.VERBOSE,
)

# The warnings filter is shared by all threads.
_parsing = Lock()


def statements(text: str) -> list[str]:
    """Splits code into statements. A comment line joins the statement after it, or else the last one."""
    ends = statement_ends(text)
    if ends and not re.sub(r"#.*", "", text[ends[-1] :]).strip():
        ends.pop()
    return cut(text.rstrip(" \t"), ends)


def statement_ends(text: str) -> list[int]:
    """Where each whole statement ends, with the blank lines after it. A block's first line is one by itself.

    It uses no parser, since the program may be incomplete.
    """
    ends, depth, has_code = [], 0, False
    for piece in PIECE.finditer(text):
        depth = max(depth + bool(piece["opening"]) - bool(piece["closing"]), 0)
        if piece["end"] and has_code and not depth:
            ends.append(piece.end())
        if not piece["comment"] and not depth:
            has_code = not piece["end"]
    return ends


def code_in(reply: str) -> str:
    """The program in a reply. Of several fenced blocks, keeps those with definitions or imports, and not demos."""
    reply = with_plain_line_ends(reply)
    if (begins_with_mark(reply) or THINKING.search(reply)) and not _parse_continuation(reply):
        reply = after_thinking(reply)
    if FENCE not in reply or _parse_continuation(reply):
        return reply
    # Where the prompt opened the block, the reply only closes it.
    before, _, after = reply.partition(FENCE)
    if not after.partition("\n")[0].strip() and _is_code(before):
        return before
    blocks = [
        re.sub(f"(?m)^{indentation}", "", block)
        for indentation, language, block in FENCED.findall(reply)
        if language.lower() in PYTHON_NAMES and block.strip()
    ]
    return ("".join(filter(_is_part_of_program, blocks)) or blocks[0]) if blocks else reply


def _is_code(text: str) -> bool:
    """Whether `text` is a program. Parsing is not enough: `Solution` and `Answer: yes` are valid Python."""
    module = _parse_continuation(text)
    return module is not None and not all(isinstance(each, ast.Expr | ast.AnnAssign) for each in module.body)


def _is_part_of_program(block: str) -> bool:
    if (module := parse(block)) is None:
        return False
    if names := DEFINITION.findall(block):
        return not all(name.lower().startswith("test") for name in names)
    return all(isinstance(each, ast.Import | ast.ImportFrom) for each in module.body)


def _parse_continuation(text: str) -> ast.Module | None:
    """A whole program, or the body of a function whose head is in the question."""
    return parse(text) or parse(f"def head():\n{text}")


def parse(source: str) -> ast.Module | None:
    """None if `source` is not Python. Parsing runs nothing."""
    try:
        with _parsing, warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def with_plain_line_ends(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text)


def whole_program(question: str, solution: str) -> str:
    """Joins the starter code and the solution. If that defines the function again, the header gets an empty body."""
    head = starter(question)
    if head.endswith(":\n") and not solution.lstrip("\n").startswith((" ", "\t")):
        head += EMPTY_BODY
    return head + solution


@lru_cache(maxsize=4096)
def starter(question: str) -> str:
    """The question, if it ends in a function header as in HumanEval and so starts the solution. Otherwise empty."""
    text = question.rstrip() + "\n"
    last: ast.AST | None = parse(text + EMPTY_BODY if text.endswith(":\n") else text)
    while isinstance(last, ast.Module | ast.ClassDef) and last.body:
        last = last.body[-1]
    return text if isinstance(last, ast.FunctionDef | ast.AsyncFunctionDef) else ""
