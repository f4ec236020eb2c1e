"""The prompt for a frozen backbone, which must be told the task since its weights cannot learn it."""

from typing import Any

from prmflow.reward.scores import Prompt

TASK = "Check this solution step by step. It may contain a mistake.\n\nProblem: "
BEFORE_STEPS = "\nSolution:\n"
REPLY, MESSAGE = "<a reply>", "<the message>"


def prompt_for(tokenizer: Any, question: str) -> Prompt:
    """Puts the solution in a user turn that ends with `question`."""
    opening, closing = _user_turn(tokenizer) if tokenizer.chat_template else ("", "\nAnswer:")
    return Prompt(opening + TASK, BEFORE_STEPS, f"\n{question}{closing}")


def _user_turn(tokenizer: Any) -> tuple[str, str]:
    """The template around a second user turn. The first has a system prompt, which costs tokens and may be dated."""
    turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": REPLY}]
    turns.append({"role": "user", "content": MESSAGE})
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    opening, _, closing = text.partition(REPLY)[2].partition(MESSAGE)
    return opening.lstrip().removeprefix(tokenizer.eos_token or "").lstrip(), closing
