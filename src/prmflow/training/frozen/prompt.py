"""The prompt under which a frozen backbone reads a solution. Its weights cannot learn the task, so it is told."""

from typing import Any

from prmflow.reward.scores import Prompt

TASK = "Check this solution step by step. It may contain a mistake.\n\nProblem: "
BEFORE_STEPS = "\nSolution:\n"
REPLY, MESSAGE = "<a reply>", "<the message>"


def prompt_for(tokenizer: Any, question: str) -> Prompt:
    """The solution stands in a user's turn, which the question ends."""
    opening, closing = _user_turn(tokenizer) if tokenizer.chat_template else ("", "\nAnswer:")
    return Prompt(opening + TASK, BEFORE_STEPS, f"\n{question}{closing}")


def _user_turn(tokenizer: Any) -> tuple[str, str]:
    """That of a second turn. Before the first comes a system prompt, which costs tokens and may hold a date."""
    turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": REPLY}]
    turns.append({"role": "user", "content": MESSAGE})
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    opening, _, closing = text.partition(REPLY)[2].partition(MESSAGE)
    return opening.lstrip().removeprefix(tokenizer.eos_token or "").lstrip(), closing
