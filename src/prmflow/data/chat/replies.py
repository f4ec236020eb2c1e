"""A row's solutions as prompts with completions, which is how trainers take them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prmflow.core.context import context_in
from prmflow.core.files import Record, digest
from prmflow.core.splitter import BY_TURN, Splitter
from prmflow.data.cells import without_nulls
from prmflow.data.chat.conversation import Conversation
from prmflow.data.chat.messages import Message, parts_of, read_messages
from prmflow.data.chat.solutions import Chat, chat_in, has_steps, read_solution, solution_fields
from prmflow.data.rows import Row, UnusableRowError

OPENAI_FIELDS = {"role", "content", "name", "reasoning_content", "reasoning", "thinking", "refusal", "annotations"}
OPENAI_FIELDS |= {"tool_calls", "tool_call_id", "function_call"}


@dataclass(frozen=True)
class Reply:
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
        yield _reply(fields)
        return
    if not all(isinstance(each, str) for each in responses):
        raise UnusableRowError(f"`responses` that are not a list of strings ({responses!r:.60})")
    if not (written := [each for each in responses if each.strip()]):
        raise UnusableRowError("only empty `responses`")
    yield from (_reply(fields | {"response": each, "steps": None}) for each in written)


def _reply(fields: Record) -> Reply:
    whole = read_solution(fields, BY_TURN)
    if not whole.steps:
        raise UnusableRowError("an empty list of `steps`")
    if has_steps(fields):
        text = "".join(step if step.endswith("\n") else f"{step}\n" for step in whole.steps).rstrip()
        chat = Chat([{"role": "user", "content": whole.question}, {"role": "assistant", "content": text}])
    else:
        chat = chat_in(fields)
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
    results = [
        {"role": "tool", "tool_call_id": part.call_id, "content": part.text}
        for part in message.parts
        if part.kind == "result"
    ]
    own: Record = {"role": message.role, "content": message.text}
    if reasoning := "\n\n".join(part.text for part in message.parts if part.kind == "reasoning"):
        own["reasoning_content"] = reasoning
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
