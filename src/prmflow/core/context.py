"""Context inside a step or a question: what users and tools said, which a model reads and never scores.

A step of a conversation is its context, a mark, and the assistant's own text. So trees, scorers and servers handle
conversations as they do any solution. Text without the mark has no context.
"""

MARK = "\ufdd0"
"""A noncharacter, which Unicode sets aside for a program's own use."""


def with_context(context: str, text: str) -> str:
    context, text = without_mark(context), without_mark(text)
    return context + MARK + text if context else text


def context_in(step: str) -> str:
    return step.rpartition(MARK)[0]


def own_text(step: str) -> str:
    """What the assistant wrote in a step, or what the user asked in a question."""
    return step.rpartition(MARK)[2]


def without_mark(step: str) -> str:
    """The context and the text as one, for a reader that makes no difference between them."""
    return step.replace(MARK, "")
