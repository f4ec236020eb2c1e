"""Who says what in a text under a chat template, so that what tools and users said is not taken for the policy's.

No template is known by name. A turn starts at a special token that names a role or is followed by one, and the end of
a prompt shows how its template opens the assistant's turn and closes the one before.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from prmflow.core.files import Record
from prmflow.core.steps import END_THINK, THINK
from prmflow.data.chat.messages import as_json

Pieces = Sequence[str]
"""Texts and marks by turns, as `re.split` gives them. A mark is a special token."""

CALL, END_CALL = "<tool_call>", "</tool_call>"
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "inst"), "user"),
    **dict.fromkeys(("assistant", "model", "chatbot"), "assistant"),
    **dict.fromkeys(("tool", "ipython", "observation", "environment"), "tool"),
}
BAR = "[|\N{FULLWIDTH VERTICAL LINE}]"
MARK = re.compile(
    rf"""[<\[\N{{LEFT-POINTING ANGLE BRACKET}}\N{{LEFT ANGLE BRACKET}}]{BAR}/?[\w"\N{{LOWER ONE EIGHTH BLOCK}}]+{BAR}
         [>\]\N{{RIGHT-POINTING ANGLE BRACKET}}\N{{RIGHT ANGLE BRACKET}}]
       | <\|[a-z_]{{3,}}> | <[a-z_]{{3,}}\|> | </?s> | <(?:start|end)_of_\w+>
       | <(?:\w+:)?(?i:bos|eos|eod|pad)(?:_TOKEN)?>
       | \[/?(?:INST|THINK|ARGS|EOS|[A-Z]{{3,}}_[A-Z_]{{3,}})\]""",
    re.VERBOSE,
)
"""What special tokens look like, for a text that comes without its tokenizer."""

_TAG = r"<[^<>\s]{1,40}>"
_BEFORE_ASSISTANT = re.compile(rf"({_TAG})\s*({_TAG})(?:assistant|model)\n")
_HEADER = re.compile(r"\s*([\w.-]+)(?: to=(?:functions\.)?(\S+)| [\w.-]+\Z)?(: ?|\n|\Z)")
_CHANNEL = re.compile(r"(\w*)(?: to=(?:functions\.)?(\S+))?(?: (?:json|code))?")
_FILLERS = {"start", "begin", "end", "im", "message", "token", "prompt"}
_RESULT_WORDS = {"response", "result", "results", "output", "outputs"}
_THINKING = {"think", "thinking", "thought", "analysis", "self"}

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


def split_marks(text: str, prompt: str) -> list[str]:
    """A tag of another look is a mark too if `prompt` starts the assistant's turn with it."""
    shown = [re.escape(tag) for tags in _BEFORE_ASSISTANT.findall(prompt)[-1:] for tag in tags]
    shown += ["</?(?:system|user|assistant)>"] * ("<assistant>" in prompt)
    return re.split(f"({'|'.join([*shown, MARK.pattern])})", text, flags=re.VERBOSE)


def without_results(text: str) -> str:
    """What a policy passes off as a tool's result is scored as its own text, but is not its answer."""
    return _QUOTED_RESULT.sub("", text)


@dataclass
class MarkedTurn:
    role: str
    text: str = ""
    """The assistant's thinking is in `<think>` and its calls are in `<tool_call>`, however its template marks them."""


class Transcript:
    """Reads a prompt, and then what followed it."""

    def __init__(self, prompt: Pieces) -> None:
        self.turns, self.has_ended = [MarkedTurn("user")], False
        self._outer: list[str] = []  # The roles that go on after the tools' results that are open.
        self._owed = ""  # What closes the open thinking or call.
        self._opener, self._own_word, self._end, self._is_named = _last_header(prompt)
        self._closes_turns = bool(self._end or not self._opener)
        self._read(prompt, is_reply=False, has_turns=True)

    def read_reply(self, reply: Pieces, has_turns: bool, is_bare: bool) -> None:
        """Without `has_turns` all of it is the assistant's. If it `is_bare`, its end tokens were taken out."""
        self._closes_turns &= not is_bare
        if self.turns[-1].role != "assistant":
            self.turns.append(MarkedTurn("assistant"))
        if recipient := re.fullmatch(r" to=(?:functions\.)?(\S+)", reply[0]):  # The rest of the prompt's header.
            self._open(recipient=recipient[1])
        self._read(["" if recipient else reply[0], *reply[1:]], is_reply=True, has_turns=has_turns)

    def _read(self, pieces: Pieces, is_reply: bool, has_turns: bool) -> None:
        self.turns[-1].text += pieces[0]
        self.has_ended = in_header = False
        for place in range(1, len(pieces), 2):
            before, mark, text = pieces[place - 1 : place + 2]
            previous = pieces[place - 2] if place > 1 and not before.strip() else ""
            role, recipient, rest = self._header(mark, "" if in_header else text, previous)
            if is_reply and role not in ("", "assistant") and self.turns[-1].role == "assistant":
                # Otherwise a policy could hide its errors from the reward model, behind a header that it wrote.
                has_paused = previous or _is_closing(mark) or before.rstrip().endswith(END_CALL)
                role = role if has_turns and (has_paused or not self._closes_turns) else ""
            if role:
                self._start(role, recipient, is_result=bool(_words(mark) & _RESULT_WORDS))
                self.turns[-1].text += text if in_header else rest
            else:
                self._within_turn(mark, text)
            self.has_ended = not (text.strip() or role == "assistant" or in_header or _is_opening(mark))
            in_header = bool(role and text and not rest and not text.endswith("\n"))

    def _header(self, mark: str, text: str, previous: str) -> tuple[str, str, str]:
        """The role whose turn starts here, if any, whom it speaks to, and the text after its header."""
        if mark == self._opener and not self._own_word:
            return "assistant", "", text
        if role := _named_role(mark):
            return role, "", "" if text == role else text
        if header := _HEADER.match(text):
            word, rest = header[1].lower(), text[header.end() :]
            if mark == self._opener:
                other = ROLES.get(word, "tool" if header[2] else "user")
                return "assistant" if word == self._own_word else other, header[2] or "", rest
            if word in ROLES and (header[3].startswith(":") if _is_closing(mark) else not self._opener):
                return ROLES[word], header[2] or "", rest
        follows_end = previous and previous == self._end and not self._is_named
        return "user" if follows_end and text.strip() else "", "", text

    def _start(self, role: str, recipient: str = "", is_result: bool = False) -> None:
        self._close()
        self._outer = [*self._outer, self.turns[-1].role] if is_result else []
        # Some templates give thinking, calls and text a header each.
        if role != "assistant" or self.turns[-1].role != role:
            self.turns.append(MarkedTurn(role))
        if role == "assistant":
            self._open(recipient=recipient)

    def _within_turn(self, mark: str, text: str) -> None:
        words = _words(mark)
        if _is_closing(mark):
            self._close()
            if words & _RESULT_WORDS and self._outer:
                self.turns.append(MarkedTurn(self._outer.pop()))
        elif words == {"channel"} and (channel := _CHANNEL.match(text)):
            self._open(channel[1], channel[2] or "")
            text = text[channel.end() :]
        elif words == {"constrain"}:
            text = re.sub(r"\A\w+", "", text)
        elif words & _THINKING:
            self._open("think")
        elif words & {"tool", "function"} and words & {"call", "calls"}:
            self._close()
            self._open(recipient=" ")
        elif not words or words & {"args", "sep"}:  # Between the parts of a call.
            text = ('"' if '"' in mark else " " * (self._owed == END_CALL)) + text
        self.turns[-1].text += text

    def _open(self, channel: str = "", recipient: str = "") -> None:
        if self._owed or self.turns[-1].role != "assistant":
            return
        if recipient not in ("", "self", "user"):
            self.turns[-1].text, self._owed = f"{self.turns[-1].text}{CALL}{recipient} ", END_CALL
        elif {channel, recipient} & _THINKING:
            self.turns[-1].text, self._owed = self.turns[-1].text + THINK, END_THINK + "\n\n"

    def _close(self) -> None:
        self.turns[-1].text, self._owed = self.turns[-1].text + self._owed, ""


def _last_header(prompt: Pieces) -> tuple[str, str, str, bool]:
    """The mark and word that open the assistant's turn, the mark just before them, and whether they name the role."""
    unnamed = ("", "", "", True)
    for place in reversed(range(1, len(prompt), 2)):
        mark, header = prompt[place], _HEADER.match(text := prompt[place + 1])
        word = header[1].lower() if header and not _named_role(mark) else ""
        end = prompt[place - 2] if place > 1 and not prompt[place - 1].strip() else ""
        if role := _named_role(mark) or ROLES.get(word):
            # As in `<end_of_utterance>Assistant:`, where the mark belongs to the turn before.
            is_in_prose = word and _is_closing(mark)
            return (mark, word, end, True) if role == "assistant" and not is_in_prose else unnamed
        if end and place == len(prompt) - 2 and (word or not text.replace(THINK, "").strip()):
            unnamed = (mark, word, end, False)
    return unnamed


def _named_role(mark: str) -> str:
    if mark == "[/INST]":
        return "assistant"
    words = _words(mark) - _FILLERS
    name = "tool" if "tool" in words and words - _RESULT_WORDS == {"tool"} else " ".join(words)
    return "" if _is_closing(mark) else ROLES.get(name, "")


def _words(mark: str) -> set[str]:
    return set(re.findall("[a-z]+", mark.lower()))


def _is_closing(mark: str) -> bool:
    is_mirrored = mark.endswith("|>") and not mark.startswith("<|")
    return "/" in mark or is_mirrored or bool(_words(mark) & {"end", "endoftext", "eos", "eot", "eom", "return"})


def _is_opening(mark: str) -> bool:
    return not _is_closing(mark) and bool(_words(mark) & {"start", "begin", "channel", "message", "turn", *_THINKING})


def _take_prompt(transcript: Transcript) -> str | list[Record]:
    """Leaves only the beginning of the reply in the transcript."""
    turns = transcript.turns
    if turns[-1].role == "assistant":
        first, *history, last = turns
        if any(turn.role == "user" for turn in history):  # A word before the first header is a special token.
            first = MarkedTurn("system", first.text if len(first.text.split()) > 1 else "")
        transcript.turns = [last]
        return _messages([first, *history], has_calls=True)
    text = "".join(turn.text for turn in turns)
    start = opening.start() if (opening := _OPEN_THINKING.search(text)) else len(text)
    transcript.turns = [MarkedTurn("assistant", text[start:])]
    return text[:start]


def _take_opening(prompt: Any) -> tuple[Any, list[MarkedTurn]]:
    """A chat may end with thinking that the policy is to go on with."""
    last = prompt[-1] if isinstance(prompt, list | tuple) and prompt else None
    text = last.get("content") if isinstance(last, dict) and last.get("role") == "assistant" else None
    if isinstance(text, str) and _OPEN_THINKING.match(text):
        return prompt[:-1], [MarkedTurn("assistant", text)]
    return prompt, [MarkedTurn("assistant")]


def _divided(turn: MarkedTurn, is_bare: bool) -> Iterator[MarkedTurn]:
    """What passes for the assistant's turn may hold others' that have no special token."""
    start, is_own = 0, turn.role == "assistant"
    for found in BARE_TURN.finditer(turn.text) if is_own and is_bare else ():
        yield from _around_results(turn.text[start : found.start()])
        said = "".join(filter(None, found.group("said", "line", "returned", "value")))
        yield MarkedTurn(ROLES[(found["role"] or found["speaker"] or "tool").lower()], said)
        start = found.end()
    yield from _around_results(turn.text[start:]) if is_own else [turn]


def _around_results(text: str) -> Iterator[MarkedTurn]:
    start = 0
    for found in INLINE_RESULTS.finditer(text):
        yield from (MarkedTurn("assistant", text[start : found.start("said")]), MarkedTurn("tool", found["said"]))
        start = found.end()
    yield MarkedTurn("assistant", text[start:])


def _messages(turns: Sequence[MarkedTurn], has_calls: bool) -> list[Record]:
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
