"""A row's solutions as prompts with completions, which is how trainers take them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prmflow.core.context import context_in
from prmflow.core.files import Record, digest
from prmflow.data.chat import Conversation, Split, role_name, without_nulls
from prmflow.data.responses import given_messages, read_solution, solution_fields
from prmflow.data.rows import Row, UnusableRowError


@dataclass(frozen=True)
class Reply:
    prompt: list[Record]
    """The messages up to the user's last that has an answer."""
    completion: list[Record]
    tools: list[Record] | None
    fields: Record
    key: str
    """Equal for prompts that a model reads alike, whatever their white space or their ids of tool calls."""

    def read(self, split: Split) -> tuple[Conversation, int]:
        """All the steps, and the first that is the completion's."""
        chat = read_solution(self.fields, split)
        return chat, chat.first_step_after(len(self.prompt))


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
    whole = read_solution(fields, lambda text: [text])
    if not whole.steps:
        raise UnusableRowError("an empty list of `steps`")
    if whole.last_steps:
        messages = list(map(_plain, given_messages(fields)[: max(whole.last_steps) + 1]))
    else:
        text = "".join(step if step.endswith("\n") else f"{step}\n" for step in whole.steps).rstrip()
        messages = [{"role": "user", "content": whole.question}, {"role": "assistant", "content": text}]
    asked = 1 + max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
    first = whole.first_step_after(asked)
    key = digest(whole.question.strip(), whole.steps[:first], context_in(whole.steps[first]))
    return Reply(messages[:asked], messages[asked:], without_nulls(fields.get("tools")) or None, fields, key)


def _plain(message: Any) -> Record:
    """Chat templates need a role in lower case, and a content even beside tool calls."""
    return {"role": None, "content": ""} | dict(without_nulls(message)) | {"role": role_name(message["role"])}
