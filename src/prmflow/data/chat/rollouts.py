"""A rollout that a trainer gives as text, as messages. What tools and users said in it is not the policy's."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from prmflow.core.files import Record
from prmflow.core.steps import END_THINK, THINK
from prmflow.data.chat.marks import CALL, END_CALL, ROLES, Pieces, Transcript, Turn, split_marks
from prmflow.data.chat.messages import as_json

_TOOLS_TAGS = "tool_(?:response|result|output)|function_results?|observation|information|interpreter"
_RESULT_TAGS = f"{_TOOLS_TAGS}|result|output"  # A policy may also put its own answer into these two.
_RESULTS = rf"(?>(?:\s*<(?P<tag>{_RESULT_TAGS})(?:\s[^<>]*)?>.*?(?:</(?P=tag)>|\Z)|\s*```output\n.*?(?:```|\Z))+)"
_OTHERS = "|".join(word for word, role in ROLES.items() if role in ("user", "tool"))

INLINE_RESULTS = re.compile(
    rf"(?:</(?:[^<>]*calls?|tool|function|search|code|python|action)>|```)(?P<said>(?:tool [\w.-]+)?{_RESULTS})",
    re.DOTALL,
)
"""Only after a call. Anywhere else, it is the policy that wrote them."""
BARE_TURN = re.compile(
    rf"""(?<![A-Za-z _-])(?P<role>{_OTHERS})\n(?P<said>{_RESULTS}?.*?)(?:(?<![ ])(?:assistant|model)\n|\Z)
       | \n(?P<speaker>User|Human|Tool|Observation):(?P<line>.*?)(?:\nAssistant:|(?=\nThought:|\nFinal[ ]Answer:))
       | functions\.[\w.-]+[ ]to=assistant(?:commentary)?(?P<returned>.*?)(?=assistant(?:analysis|commentary|final)|\Z)
       | (?<=}})response:[\w.-]+(?P<value>\{{(?:[^{{}}]|\{{[^{{}}]*\}})*+\}}?)""",
    re.DOTALL | re.VERBOSE,
)
"""What is left of another speaker's turn once the special tokens are taken out."""

_QUOTED_RESULT = re.compile(rf"<({_TOOLS_TAGS})>.*?(?:</\1>|\Z)", re.DOTALL)
_RESULT_TAG = re.compile(rf"</?(?:{_RESULT_TAGS})(?: [^<>]*)?>|```output\n|```\s*\Z")
_CALLS = re.compile(rf"{CALL}(.*?)(?:{END_CALL}|\Z)", re.DOTALL)
_CALLED = re.compile(r"\W*(?:call:|function[= ])?([\w.-]*)(?:\((.*)\)\]?\Z|>?(.*))", re.DOTALL)
_EMPTY_THINKING = re.compile(rf"\A\s*(?:{THINK}\s*)?{END_THINK}\s*")
_OPEN_THINKING = re.compile(
    rf"{THINK}\s*(?:{END_THINK}\s*)?\Z|(?:^|(?<=assistant:) ?){THINK}(?!.*</?think>)", re.DOTALL | re.MULTILINE | re.I
)
"""At a prompt's end. A tag in the middle of a sentence is only an instruction."""


class Exchange(NamedTuple):
    prompt: Any
    """A text, or messages."""
    reply: list[Record]
    """It is empty if the policy was cut off, or has said nothing since a tool's result."""
    has_others: bool = False
    """Whether anybody but the policy was found to speak after the prompt."""


def read_rollout(
    prompt: Any, reply: Pieces, *, has_turns: bool, is_bare: bool = False, needs_end: bool = False
) -> Exchange:
    """`prompt` is messages, a plain text, or a text under a chat template. What it begins of the reply moves there.

    `has_turns` is false where the trainer vouches that the policy wrote all of the reply. `is_bare` says that the
    special tokens were taken out, and `needs_end` that a reply which does not end in one was cut off.
    """
    if isinstance(prompt, str):
        transcript = Transcript(split_marks(prompt, prompt))
        prompt = _take_prompt(transcript)
    else:
        transcript = Transcript([""])
        prompt, transcript.turns = _take_opening(prompt)
    transcript.read_reply(reply, has_turns, is_bare)
    turns = [own for turn in transcript.turns for own in (_divided(turn, is_bare) if has_turns else [turn])]
    messages = _messages(turns, has_turns)
    while messages and messages[-1]["role"] == "user":
        messages.pop()
    is_whole = messages and messages[-1]["role"] == "assistant" and (transcript.has_ended or not needs_end)
    return Exchange(prompt, messages if is_whole else [], any(turn.role != "assistant" for turn in turns))


def without_results(text: str) -> str:
    """What a policy passes off as a tool's result is scored as its own text, but is not its answer."""
    return _QUOTED_RESULT.sub("", text)


def _take_prompt(transcript: Transcript) -> str | list[Record]:
    """Leaves only the beginning of the reply in the transcript."""
    turns = transcript.turns
    if turns[-1].role == "assistant":
        first, *history, last = turns
        if any(turn.role == "user" for turn in history):  # A word before the first header is a special token.
            first = Turn("system", first.text if len(first.text.split()) > 1 else "")
        transcript.turns = [last]
        return _messages([first, *history], has_calls=True)
    text = "".join(turn.text for turn in turns)
    start = opening.start() if (opening := _OPEN_THINKING.search(text)) else len(text)
    transcript.turns = [Turn("assistant", text[start:])]
    return text[:start]


def _take_opening(prompt: Any) -> tuple[Any, list[Turn]]:
    """A chat may end with thinking that the policy is to go on with."""
    last = prompt[-1] if isinstance(prompt, list | tuple) and prompt else None
    text = last.get("content") if isinstance(last, dict) and last.get("role") == "assistant" else None
    if isinstance(text, str) and _OPEN_THINKING.match(text):
        return prompt[:-1], [Turn("assistant", text)]
    return prompt, [Turn("assistant")]


def _divided(turn: Turn, is_bare: bool) -> Iterator[Turn]:
    """What passes for the assistant's turn may hold others' that have no special token."""
    start, is_own = 0, turn.role == "assistant"
    for found in BARE_TURN.finditer(turn.text) if is_own and is_bare else ():
        yield from _around_results(turn.text[start : found.start()])
        said = "".join(filter(None, found.group("said", "line", "returned", "value")))
        yield Turn(ROLES[(found["role"] or found["speaker"] or "tool").lower()], said)
        start = found.end()
    yield from _around_results(turn.text[start:]) if is_own else [turn]


def _around_results(text: str) -> Iterator[Turn]:
    start = 0
    for found in INLINE_RESULTS.finditer(text):
        yield from (Turn("assistant", text[start : found.start("said")]), Turn("tool", found["said"]))
        start = found.end()
    yield Turn("assistant", text[start:])


def _messages(turns: Sequence[Turn], has_calls: bool) -> list[Record]:
    messages: list[Record] = []
    for turn in turns:
        if turn.role == "assistant":
            text = _EMPTY_THINKING.sub("", turn.text)
            content = list(_parts(text)) if has_calls and CALL in text else text
            messages += [{"role": turn.role, "content": content}] * bool(text.strip())
        elif turn.text.strip():
            # Many templates put a tool's result into a turn of the user's.
            is_result = turn.role == "tool" or (messages and _RESULT_TAG.match(turn.text.lstrip()))
            text = _RESULT_TAG.sub("", turn.text) if is_result else turn.text
            messages.append({"role": "tool" if is_result else turn.role, "content": text.strip()})
    return messages


def _parts(text: str) -> Iterator[Record]:
    """A call is one step, and is written as in the chats that the reward model has learnt from."""
    for place, piece in enumerate(_CALLS.split(text)):
        if piece.strip():
            yield _call(piece.strip()) if place % 2 else {"type": "text", "text": piece}


def _call(text: str) -> Record:
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"name": str(name), "arguments": arguments} | [{"name": str(name), "arguments": arguments}]:
                text = f"{name} {as_json(arguments)}"
    name, *arguments = called.groups("") if (called := _CALLED.match(text)) else ("", text)
    return {"type": "tool_call", "name": name or "tool", "arguments": "".join(arguments).strip()}
