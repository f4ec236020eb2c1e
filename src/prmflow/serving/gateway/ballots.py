"""Which of a policy's replies count as the same answer."""

import json
from collections.abc import Sequence
from contextlib import suppress

from prmflow.clients.endings import ABORTED, usual_ending
from prmflow.core.steps import after_thinking
from prmflow.data.chat.messages import CUT_OFF, Message, Part, read_messages
from prmflow.domains.domain import Domain
from prmflow.domains.grading import stated_answer
from prmflow.evaluation.scoring import number_answers
from prmflow.search.stopping import Ballot
from prmflow.serving.gateway.schemas import Choice


def ballots(choices: Sequence[Choice], scores: Sequence[float | None], domain: Domain) -> list[Ballot]:
    """A score is None unless the reply was read whole. If none was, they all weigh the same. May block."""
    is_blind = all(score is None for score in scores)
    voters = {
        index: read_messages([choice.readable])[0]
        for index, (choice, score) in enumerate(zip(choices, scores, strict=True))
        if (is_blind or score is not None) and _is_finished(choice)
    }
    answers = _answers(voters, domain)
    return [Ballot(answers.get(index), 1.0 if is_blind else score or 0.0) for index, score in enumerate(scores)]


def _answers(messages: dict[int, Message], domain: Domain) -> dict[int, int]:
    """A reply stands for its tool calls, or else for its final answer, or else for its whole text."""
    texts = {index: after_thinking(message.text) for index, message in messages.items() if not message.calls}
    stated = {index: answer for index, text in texts.items() if (answer := stated_answer([text], domain))}
    numbers = number_answers(stated.values(), domain)
    keys: dict[int, object] = {index: numbers[answer] for index, answer in stated.items()}
    if 2 * len(stated) < len(texts):  # Where most state an answer, one that states none has failed at the task.
        keys = {index: " ".join(text.split()) for index, text in texts.items()} | keys
    keys |= {index: tuple(map(_call, message.calls)) for index, message in messages.items() if message.calls}
    distinct = list(dict.fromkeys(keys.values()))
    return {index: distinct.index(key) for index, key in keys.items()}


def _call(call: Part) -> tuple[str, str]:
    """The order and spacing of the arguments do not matter."""
    with suppress(ValueError):
        return call.tool, json.dumps(json.loads(call.text), sort_keys=True)
    return call.tool, call.text


def _is_finished(choice: Choice) -> bool:
    [message] = read_messages([choice.readable])
    is_cut = usual_ending(choice.finish_reason) in (*CUT_OFF, ABORTED)
    return not is_cut and bool(after_thinking(message.text).strip() or message.calls)
