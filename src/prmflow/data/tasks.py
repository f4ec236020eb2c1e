"""Telling apart the tasks of logs that open alike, with a greeting or with an application's boilerplate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from prmflow.core.context import USER, context_in, own_text, said_in
from prmflow.core.problem import FROM_LOG, TASK, wording_in
from prmflow.core.tree import Tree, step_id

TASK_IDS = ("task_id", "instance_id", "problem_id", "question_id", "example_id")
SESSION_IDS = ("session_id", "conversation_id", "thread_id", "gen_ai.conversation.id", "session.id")
GREETING_WORDS = 4
MIN_OPENED, MOST_ROLLOUTS = 5, 50
"""Boilerplate opens at least the first number of different logs. More than the second are not one task's rollouts."""


def tell_tasks_apart(trees: Sequence[Tree], reviews: Sequence[Tree]) -> None:
    """Gives each log whose question says nothing the words that do. A review gets those of the log that it rates."""
    logs = [tree for tree in trees if FROM_LOG in tree.problem.extra and TASK not in tree.problem.extra and tree.logs]
    said = [(_task_id(tree), _said_to_it(tree)) for tree in logs]
    counts = Counter(text for _, texts in set(said) for text in set(texts))
    many = min(max(MIN_OPENED, len(set(said)) / 5), max(MOST_ROLLOUTS, len(set(said)) / 20))

    def says_nothing(text: str) -> bool:
        is_greeting = len(words := wording_in(text)) <= GREETING_WORDS and all(map(str.isalpha, words))
        return counts[text] >= (2 if is_greeting else many)

    tasks = {}
    for tree, (task_id, (question, *rest)) in zip(logs, said, strict=True):
        telling = next((wording_in(text) for text in rest if text and not says_nothing(text)), None)
        if says_nothing(question) and (task := telling or ([task_id] if task_id else None)):
            tree.problem = replace(tree.problem, extra=tree.problem.extra | {TASK: task})
            tasks[step_id(tree.problem, tree.logs[0].path)] = task
    for tree in reviews if tasks else ():
        if tree.logs and (task := tasks.get(step_id(tree.problem, tree.logs[0].path))):
            tree.problem = replace(tree.problem, extra=tree.problem.extra | {TASK: task})


def _task_id(tree: Tree) -> str:
    return next((str(tree.problem.extra[name]) for name in TASK_IDS if name in tree.problem.extra), "")


def _said_to_it(tree: Tree) -> tuple[str, ...]:
    """The user's messages, and then the system prompt, which holds the task only if they do not."""
    later = (text for step in tree.logs[0].steps for speaker, text in said_in(context_in(step)) if speaker == USER)
    texts = (own_text(tree.problem.question), *later, context_in(tree.problem.question))
    return tuple(" ".join(text.casefold().split()) for text in texts)
