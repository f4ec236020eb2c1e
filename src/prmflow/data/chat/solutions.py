"""The solution in a row, whatever columns hold it: as steps to score, or as a prompt and a completion to train on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from prmflow.core.files import Record, digest
from prmflow.core.splitter import BY_TURN, Splitter
from prmflow.core.steps import MAX_STEPS, context_in, without_mark
from prmflow.data.chat.conversation import Conversation, read_conversation
from prmflow.data.chat.messages import Message, as_json, parts_of, read_messages, role_of
from prmflow.data.records import unpacked_fields, without_nulls
from prmflow.data.rows import (
    CHAT_NAMES,
    QUESTION_NAMES,
    REPLY_NAMES,
    SYSTEM_NAMES,
    TOOL_NAMES,
    Row,
    UnusableRowError,
    first_cell,
    list_in,
    normalize_name,
    plain_fields,
)

HOW_TO_GIVE = "A row needs `messages`, or a `problem` with a `response` or a list of `steps`."

OPENAI_FIELDS = {
    *("role", "content", "name", "reasoning_content", "reasoning", "thinking", "refusal", "annotations"),
    *("tool_calls", "tool_call_id", "function_call"),
}


class Chat(NamedTuple):
    """What a row holds, in the shapes that it came in."""

    messages: list[Any]
    system: str = ""
    tools: Any = None
    prompt: int = 0
    """How many of the messages came as a prompt. What the assistant says there before the question is an example."""
    is_text: bool = False
    """Whether the messages only stand for a problem and a response."""

    def read(self, splitter: Splitter) -> Conversation:
        messages = read_messages(self.messages)
        # Logs often repeat the system prompt in a column of its own.
        system = "" if any(each.text == self.system for each in messages[:1]) else self.system
        tools = as_json(without_nulls(self.tools)) if self.tools else ""
        solution = read_conversation(messages, splitter, system, tools, self.prompt)
        return _valid(replace(solution, is_chat=not self.is_text))


def read_solution(fields: Record, splitter: Splitter) -> Conversation:
    """Given steps are taken as they are. A problem with a response is read as a chat of two messages."""
    if not has_steps(fields):
        return _chat_in(fields).read(splitter)
    given = given_steps(fields)
    return replace(given, question=without_mark(given.question), steps=tuple(map(without_mark, given.steps)))


def read_reply(prompt: Any, reply: Any, splitter: Splitter) -> tuple[Conversation, int]:
    """Each is a text or messages. Also returns the reply's first step, since the prompt may hold earlier turns."""
    history = as_messages(prompt, "user")
    is_text = isinstance(prompt, str) and isinstance(reply, str)
    solution = Chat([*history, *as_messages(reply, "assistant")], is_text=is_text).read(splitter)
    return solution, solution.first_step_after(len(history))


def id_of(row: Row) -> Any:
    return next((cell for name, cell in row.fields.items() if normalize_name(name) == "id"), None)


def solution_fields(row: Row) -> Record:
    """A response that looks like a list of texts is still what the model wrote."""
    given, fields = plain_fields(row), unpacked_fields(row)
    for name in ("response", "completion"):
        if isinstance(given.get(name), str) and isinstance(fields[name], list) and not any(map(role_of, fields[name])):
            fields[name] = given[name]
    return fields


def messages_in(fields: Record) -> list[Any]:
    """All that the row gives as messages, and a `response` to a chat that waits for one."""
    chat, asked, reply = _chat_cell(fields), _asked(fields), first_cell(fields, REPLY_NAMES)
    given = _unwrapped(reply) if isinstance(reply, Mapping) else list_in(reply)
    replies = given if any(map(role_of, given)) else []
    if isinstance(chat, list):
        text = first_cell(fields, ("response", "completion"))
        texts = [{"role": "assistant", "content": text}] if text else []
        return chat if role_of(chat[-1]) == "assistant" else [*chat, *(replies or texts)]
    prompt = asked.get("messages") if isinstance(asked, Mapping) else asked
    return [*prompt, *replies] if isinstance(prompt, list) and any(map(role_of, prompt)) else replies


def has_steps(fields: Record) -> bool:
    return fields.get("steps") is not None and (isinstance(_asked(fields), str) or not _chat_cell(fields))


def given_steps(fields: Record) -> Conversation:
    """With any marks of context, which only prmflow's own files may hold."""
    if not isinstance(steps := fields["steps"], list) or not all(isinstance(step, str) for step in steps):
        raise UnusableRowError(f"`steps` that are not a list of strings ({steps!r:.60})")
    require_few_steps(steps)
    return _valid(Conversation(_question(_asked(fields)), tuple(steps)))


def _chat_in(fields: Record) -> Chat:
    system = Message("system", tuple(parts_of(first_cell(fields, SYSTEM_NAMES)))).text
    tools = [tool for name in TOOL_NAMES if fields.get(name) for tool in _listed(fields[name])]
    name = next((name for name in REPLY_NAMES if fields.get(name) not in (None, "", [])), None)
    if (messages := _chat_cell(fields)) is not None:
        if not isinstance(messages, list):
            raise UnusableRowError(f"`messages` that are not a list ({messages!r:.60})")
        return Chat([*messages, *(_new_reply(messages, fields[name], name) if name else ())], system, tools)
    if isinstance(asked := _asked(fields), Mapping) and "messages" in asked:  # An API's whole request.
        return _chat_in(fields | dict(asked))
    prompt = asked if isinstance(asked, list) else [{"role": "user", "content": _question(asked)}]
    if name is None and prompt and role_of(prompt[-1]) == "assistant":
        return Chat(prompt, system, tools)
    if name is None or not str(fields[name]).strip():
        raise UnusableRowError("no `steps`, `response` or `messages`")
    is_text = not isinstance(asked, list) and not isinstance(fields[name], list | Mapping)
    return Chat([*prompt, *_reply_messages(fields[name], name)], system, tools, len(prompt), is_text)


def as_messages(given: Any, role: str) -> list[Any]:
    """A text, one message or several, as a list of messages."""
    return _listed(given) if isinstance(given, list | tuple | Mapping) else [{"role": role, "content": given}]


def require_few_steps(steps: Sequence[str]) -> None:
    if len(steps) > MAX_STEPS:
        raise UnusableRowError(f"{len(steps)} steps, and the limit is {MAX_STEPS}")


def _reply_messages(cell: Any, name: str) -> list[Any]:
    messages = _unwrapped(cell) if isinstance(cell, Mapping) else as_messages(cell, "assistant")
    if not any(map(role_of, messages)):
        raise UnusableRowError(f"a `{name}` that is neither text nor a message ({cell!r:.60})")
    return messages


def _unwrapped(reply: Mapping[str, Any]) -> list[Any]:
    """A log may keep an API's whole answer, of which the messages are one field."""
    if isinstance(body := reply.get("body"), Mapping):
        return _unwrapped(body)
    choices = reply.get("choices")
    holder = choices[0] if isinstance(choices, list) and len(choices) == 1 and isinstance(choices[0], dict) else reply
    return _listed(reply if role_of(reply) else holder.get("message") or holder.get("output") or reply)


def _new_reply(messages: list[Any], cell: Any, name: str) -> list[Any]:
    """The reply in a column beside a chat, unless it only repeats the chat's end, or a piece of that."""
    read, reply = read_messages(messages), _reply_messages(cell, name)
    if not read or read[-1].role != "assistant":
        return reply
    said = [part.text for message in read if message.role != "user" for part in message.parts]
    if all(any(part.text.strip() in text for text in said) for each in read_messages(reply) for part in each.parts):
        return []
    raise UnusableRowError(f"a `{name}` that differs from the reply that its messages end with")


def chat_column(fields: Record) -> str | None:
    """A `transcript` or a `conversation` may also be a text that a question is about."""
    return next((name for name in CHAT_NAMES if any(map(role_of, list_in(fields.get(name))))), None)


def _chat_cell(fields: Record) -> object:
    return fields.get(chat_column(fields) or "messages") or None


def _asked(fields: Record) -> object:
    return first_cell(fields, ("problem", *QUESTION_NAMES))


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _question(question: object) -> str:
    if not isinstance(question, str) or not question.strip():
        raise UnusableRowError("no question" + (f" that is a text ({question!r:.60})" if question else ""))
    return question


def _valid(solution: Conversation) -> Conversation:
    try:
        "".join([solution.question, *solution.steps]).encode()
    except UnicodeError:  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        raise UnusableRowError("characters that are not valid text") from None
    return solution


@dataclass(frozen=True)
class Reply:
    """What the assistant wrote to one prompt, in the shape that trainers take."""

    prompt: list[Record]
    """The messages up to the user's last that has an answer."""
    completion: list[Record]
    tools: list[Record] | None
    fields: Record
    history: int
    """How many of the row's own messages the prompt stands for."""
    key: str
    """Equal for prompts that a model reads alike, whatever their white space or their ids of tool calls."""

    def read(self, splitter: Splitter) -> tuple[Conversation, int]:
        """All the steps, and the first that is the completion's."""
        chat = read_solution(self.fields, splitter)
        return chat, chat.first_step_after(self.history)


def replies_in(row: Row) -> Iterator[Reply]:
    """One, or one for each text in the row's `responses`."""
    fields = solution_fields(row)
    if not isinstance(responses := fields.pop("responses", None), list) or not responses:
        yield _as_reply(fields)
        return
    if not all(isinstance(each, str) for each in responses):
        raise UnusableRowError(f"`responses` that are not a list of strings ({responses!r:.60})")
    if not (written := [each for each in responses if each.strip()]):
        raise UnusableRowError("only empty `responses`")
    yield from (_as_reply(fields | {"response": each, "steps": None}) for each in written)


def _as_reply(fields: Record) -> Reply:
    whole = read_solution(fields, BY_TURN)
    if not whole.steps:
        raise UnusableRowError("an empty list of `steps`")
    if has_steps(fields):
        text = "".join(step if step.endswith("\n") else f"{step}\n" for step in whole.steps).rstrip()
        chat = Chat([{"role": "user", "content": whole.question}, {"role": "assistant", "content": text}])
    else:
        chat = _chat_in(fields)
    messages = [each for each in read_messages(chat.messages) if each.index <= max(whole.last_steps, default=1)]
    history = 1 + max((each.index for each in messages if each.role == "user" and each.text), default=0)
    first = whole.first_step_after(history)
    prompt, completion = [{"role": "system", "content": chat.system}] * bool(chat.system), list[Record]()
    for message in messages:
        (prompt if message.index < history else completion).extend(_for_trainers(message, chat.messages[message.index]))
    key = digest(whole.question.strip(), whole.steps[:first], context_in(whole.steps[first]))
    return Reply(prompt, completion, without_nulls(chat.tools) or None, fields, history, key)


def _for_trainers(message: Message, given: Any) -> list[Record]:
    """OpenAI's chat format, which stays as it was given. Chat templates need a content even beside tool calls."""
    if _is_openai(given):
        return [{"role": None, "content": ""} | without_nulls(dict(given)) | {"role": given["role"].strip().lower()}]
    results = [{"role": "tool", "tool_call_id": part.call_id, "content": part.text} for part in message.results]
    own: Record = {"role": message.role, "content": message.text}
    if message.reasoning:
        own["reasoning_content"] = message.reasoning
    if message.calls:
        own["tool_calls"] = [
            {"id": call.call_id, "type": "function", "function": {"name": call.tool, "arguments": call.text}}
            for call in message.calls
        ]
    if message.role == "assistant":
        return [own, *results]
    return [*results, own] if message.text else results


def _is_openai(given: Any) -> bool:
    if not isinstance(given, Mapping) or "role" not in given or not without_nulls(dict(given)).keys() <= OPENAI_FIELDS:
        return False
    has_only_text = given["role"] == "tool" or all(part.kind == "text" for part in parts_of(given.get("content")))
    return has_only_text and all(isinstance(call, Mapping) for call in given.get("tool_calls") or ())
