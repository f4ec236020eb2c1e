"""The three ways in which a row gives a solution: as `steps`, as a `response`, or as `messages`."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from prmflow.core.files import Record
from prmflow.core.steps import MAX_STEPS
from prmflow.data.cells import unpacked_fields
from prmflow.data.chat import Conversation, Message, Split, read_conversation, role_name
from prmflow.data.rows import QUESTION_NAMES, Row, UnusableRowError, normalize_name, plain_fields

RESPONSE_NAMES = ("response", "completion")
SYSTEM_NAMES = ("system", "system_prompt")
HOW_TO_GIVE = "A row needs `messages`, or a `problem` with a `response` or a list of `steps`."


class _Chat(BaseModel):
    messages: list[Message]
    tools: list[Any] | None = None


def solution_fields(row: Row) -> Record:
    # A response that looks like a list is still what the model wrote.
    texts = {name: cell for name, cell in plain_fields(row).items() if name in RESPONSE_NAMES}
    return unpacked_fields(row) | texts


def id_of(row: Row) -> Any:
    return next((cell for name, cell in row.fields.items() if normalize_name(name) == "id"), None)


def read_solution(fields: Record, split: Split) -> Conversation:
    """Given steps are taken as they are. A problem with a response is read as a chat of two messages."""
    question = _asked(fields)
    has_steps = fields.get("steps") is not None and (isinstance(question, str) or not fields.get("messages"))
    solution = _given_steps(question, fields["steps"]) if has_steps else _chat(fields, split)
    try:
        "".join([solution.question, *solution.steps]).encode()
    except UnicodeError:  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        raise UnusableRowError("characters that are not valid text") from None
    return solution


def read_reply(prompt: Any, reply: Any, split: Split) -> tuple[Conversation, int]:
    """Each is a text or messages. Also returns the reply's first step, since the prompt may hold earlier turns."""
    history = as_messages(prompt, "user")
    chat = read_solution({"messages": [*history, *as_messages(reply, "assistant")]}, split)
    return chat, chat.first_step_after(len(history))


def as_messages(given: Any, role: str) -> list[Any]:
    """A text, one message or several, as a list of messages."""
    if isinstance(given, list | tuple):
        return list(given)
    return [given if isinstance(given, dict) else {"role": role, "content": given}]


def require_few_steps(steps: Sequence[str]) -> None:
    if len(steps) > MAX_STEPS:
        raise UnusableRowError(f"{len(steps)} steps, and the limit is {MAX_STEPS}")


def _given_steps(question: object, steps: object) -> Conversation:
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise UnusableRowError(f"`steps` that are not a list of strings ({steps!r:.60})")
    require_few_steps(steps)
    return Conversation(_question(question), tuple(steps), {})


def given_messages(fields: Record) -> list[Any]:
    """The row's own, or those that its problem and response stand for."""
    question = _asked(fields)
    messages = fields.get("messages") or question
    response = next((fields[name] for name in RESPONSE_NAMES if fields.get(name) is not None), None)
    if not isinstance(messages, list):
        if fields.get("messages"):
            raise UnusableRowError(f"`messages` that are not a list ({messages!r:.60})")
        messages = [{"role": "system", "content": fields[name]} for name in SYSTEM_NAMES if fields.get(name)]
        messages.append({"role": "user", "content": _question(question)})
        if response is None or not str(response).strip():
            raise UnusableRowError("no `steps`, `response` or `messages`")
    # Logs often repeat the last message in a column of its own.
    if response and not (fields.get("messages") and _role(messages[-1]) == "assistant"):
        messages = [*messages, *_response_messages(response)]
    return messages


def _asked(fields: Record) -> object:
    return next((fields[name] for name in ("problem", *QUESTION_NAMES) if fields.get(name) is not None), None)


def _chat(fields: Record, split: Split) -> Conversation:
    try:
        chat = _Chat(messages=given_messages(fields), tools=fields.get("tools") or None)
    except ValidationError as error:
        first = error.errors()[0]
        raise UnusableRowError(f"a bad {'.'.join(map(str, first['loc'][:3]))} ({first['msg']})") from None
    return read_conversation(chat.messages, chat.tools, split)


def _response_messages(response: object) -> list[Any]:
    if isinstance(response, list) and all(map(_role, response)):
        return response
    if isinstance(response, list | dict) and not _role(response):
        raise UnusableRowError(f"a `response` that is neither text nor a message ({response!r:.60})")
    return [response if _role(response) else {"role": "assistant", "content": str(response)}]


def _question(question: object) -> str:
    if not isinstance(question, str) or not question.strip():
        raise UnusableRowError(f"no `problem` that is a question as a string ({question!r:.60})")
    return question


def _role(message: object) -> object:
    return role_name(message.get("role")) if isinstance(message, dict) else None


def turns_of(role: str, messages: object) -> int:
    return sum(_role(message) == role for message in messages) if isinstance(messages, list) else 0
