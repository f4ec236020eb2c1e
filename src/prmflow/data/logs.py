"""A team's logs: solutions with an outcome, with labels on any of their steps, or with neither."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record, check_format
from prmflow.core.labels import whole_solution
from prmflow.core.problem import FROM_LOG, LOGGED_ID, SOURCE, TASK, Problem, wording_in
from prmflow.core.progress import note
from prmflow.core.splitter import Splitter
from prmflow.core.steps import USER, context_in, own_text, said_in
from prmflow.core.tree import LOG, REVIEW, Label, Rollout, Tree, step_id
from prmflow.data.chat.conversation import Conversation
from prmflow.data.chat.messages import role_of
from prmflow.data.chat.solutions import given_steps, has_steps, messages_in, read_solution, require_few_steps
from prmflow.data.columns import STORY_NAMES, TEST_NAMES, find_column, named_columns, take_question
from prmflow.data.outcomes import (
    LABEL_NAMES,
    NAMED_OUTCOME,
    OF_OUTCOMES,
    VERDICT_WORDS,
    YES_OR_NO,
    ScaleError,
    are_ratings,
    errored_among,
    how_to_label,
    labels_of,
    outcome_columns,
    outcome_of,
    zero_is_neutral,
)
from prmflow.data.records import cells_in, unpacked_fields
from prmflow.data.rows import (
    ANSWER_NAMES,
    CHAT_NAMES,
    QUESTION_NAMES,
    REPLY_NAMES,
    RESPONSE_NAMES,
    SPLIT_NAMES,
    SYSTEM_NAMES,
    TOOL_NAMES,
    Grader,
    Leftovers,
    Row,
    UnusableRowError,
    first_cell,
    names_for,
    normalize_name,
    other_columns,
    usable,
)

TASK_IDS = ("task_id", "instance_id", "problem_id", "question_id", "example_id")
SESSION_IDS = ("session_id", "conversation_id", "thread_id", "gen_ai.conversation.id", "session.id")
GREETING_WORDS = 4
MIN_OPENED, MOST_ROLLOUTS = 5, 50
"""Boilerplate opens at least the first number of different logs. More than the second are not one task's rollouts."""

REVIEWS_FORMAT = 1
USED_NAMES = {
    *(*CHAT_NAMES, *QUESTION_NAMES, *STORY_NAMES, *SYSTEM_NAMES, *TOOL_NAMES, *REPLY_NAMES, *RESPONSE_NAMES, "steps"),
    *(*LABEL_NAMES, NAMED_OUTCOME, *TASK_IDS, *SESSION_IDS, *SPLIT_NAMES, "group", "id"),
}


def is_log(fields: Record, params: PrepareParams) -> bool:
    """A gold answer makes a row a problem to sample, unless it has step labels or a chat that no policy could write."""
    roles = [role_of(each) for each in messages_in(fields)]
    replies = sum(role in ("assistant", None) for role in roles)
    if not replies and not any(fields.get(name) for name in (*RESPONSE_NAMES, "steps")):
        return False
    has_outcome, has_gold = bool(outcome_columns(fields)), _gold(fields, params) is not None
    if any(isinstance(fields.get(name), list | dict) for name in LABEL_NAMES) and not _lists_responses(fields):
        return "step_labels" in fields or not has_gold or are_ratings(fields["labels"])
    if has_gold and not params.prefer_outcomes:
        return bool(replies) and (roles.count("user") > 1 or (has_outcome and (replies > 1 or "tool" in roles)))
    return bool(replies) or has_outcome


@dataclass(frozen=True)
class LogReader:
    params: PrepareParams
    splitter: Splitter
    grader: Grader | None = None

    def read_all(self, rows: Sequence[Row], leftovers: Leftovers) -> list[tuple[Tree, Row]]:
        """One file's rows, which share a scale of labels and of rewards."""
        cells, asked = _cells_of(rows), {*QUESTION_NAMES, normalize_name(self.params.question_column or "")}
        if not any(messages_in(fields) or "messages" in fields or fields.keys() & asked for fields in cells):
            find_column(rows[0], "question", self.params.question_column, QUESTION_NAMES)
        has_neutral, off_scale, unused = zero_is_neutral(rows, cells), list[str](), dict[str, None]()
        following = zip(cells, errored_among(cells), strict=True)
        used = USED_NAMES | asked | named_columns(self.params)

        def read(row: Row) -> Tree:
            fields, has_errored = next(following)
            try:
                tree = self.read(fields, has_neutral, has_errored)
            except ScaleError as reason:
                off_scale.append(f"{row.where} has {reason}")
                raise
            leftovers.errored += [row.where] * has_errored
            if fields.get(SOURCE) != REVIEW:
                own = used.union(outcome_columns(fields) or ANSWER_NAMES)
                unused.update({name: None for name in fields if name not in own and fields[name] not in (None, [], {})})
            return tree

        found = list(usable(rows, read, leftovers.rows))
        if len(off_scale) > len(found) / 10:
            raise InputError(
                f"{off_scale[0]}, as have {len(off_scale)} of this file's rows. It is not clear which passed. "
                "Add a column `passed` that is true or false, or name one with `--set prepare.outcome_column=NAME`."
            )
        is_judged = any(tree.labels or tree.logs[0].correct is not None for tree, _ in found)
        if not is_judged and not any(map(outcome_columns, cells)):
            _refuse_unread_verdicts(rows, cells, unused)
        if unused and found and all(map(_ends_in_a_result, cells)):
            note(
                f"warning: no chat has a reply after its last tool result, as at {rows[0].where}. If a column holds "
                "that reply, rename it to `response`."
            )
        leftovers.columns |= unused
        return found

    def read(self, fields: Record, zero_is_neutral: bool = False, has_errored: bool = False) -> Tree:
        if is_review := fields.get(SOURCE) == REVIEW:
            check_format("This file of reviews", fields.get("format", REVIEWS_FORMAT), REVIEWS_FORMAT)
        # A review names its problem and its steps exactly as prmflow holds them.
        fields, logs, labels = fields if is_review else self._with_problem(fields), list[Rollout](), list[Label]()
        for own in _each_response(fields):
            solution = given_steps(own) if is_review and has_steps(own) else read_solution(own, self.splitter)
            require_few_steps(solution.steps)
            logs.append(whole_solution(solution.steps, LOG, None if has_errored else self._outcome(own, solution)))
            labels += labels_of(solution, own, REVIEW if is_review else LOG, zero_is_neutral)
        if not all(log.steps for log in logs):
            raise UnusableRowError("no steps")
        if is_review and not labels:
            raise UnusableRowError("no labelled step")
        # A policy can be sampled on a plain problem with a gold answer, as on those of other step labels.
        gold = "" if self.params.prefer_outcomes or solution.is_chat else self._gold_answer(fields)
        extra = other_columns({name: cell for name, cell in fields.items() if name != NAMED_OUTCOME}) | {FROM_LOG: True}
        if (shared_id := first_cell(extra, (*TASK_IDS, *SESSION_IDS))) is not None:
            extra[LOGGED_ID] = str(shared_id)
        return Tree(Problem(solution.question.strip(), gold, extra), logs, labels)

    def _with_problem(self, fields: Record) -> Record:
        fields, chosen = dict(fields), normalize_name(self.params.question_column or "")
        column = next((name for name in (chosen, *QUESTION_NAMES) if fields.get(name) is not None), None)
        if column and not any(isinstance(fields.get(name), list) for name in CHAT_NAMES):
            asked = fields[column]
            fields["problem"] = asked if isinstance(asked, list | dict) else take_question(fields, column)
        return fields

    def _outcome(self, fields: Record, solution: Conversation) -> bool | None:
        """A chat with a gold answer and no outcome is graded on its last message."""
        if outcome_columns(fields) or not (self.grader and solution.is_chat and (gold := self._gold_answer(fields))):
            return outcome_of(fields)
        start = [-1, *solution.last_steps.values()][-2] + 1
        answer = self.grader.extract("".join(map(own_text, solution.steps[start:])))
        return None if answer is None else self.grader.grade(gold, answer)

    def _gold_answer(self, fields: Record) -> str:
        gold = _gold(fields, self.params)
        if not (self.grader and isinstance(gold, str | int | float)):
            return ""
        answer = self.grader.extract(str(gold)) or str(gold).strip()
        return answer if self.grader.is_gold(answer) else ""


def _cells_of(rows: Sequence[Row]) -> list[Record]:
    """A table has an empty cell where JSON has no field. A row that lacks the named outcome gets no other."""
    fields = list(map(unpacked_fields, rows))
    named = {NAMED_OUTCOME: None} if any(NAMED_OUTCOME in own for own in fields) else {}
    return [named | {name: cell for name, cell in own.items() if cell != ""} for own in fields]


def _each_response(fields: Record) -> list[Record]:
    """A row with a list of responses has a list of outcomes."""
    if not (responses := _lists_responses(fields)):
        return [fields]
    outcomes = {name: fields[name] for name in outcome_columns(fields)}
    if not all(isinstance(cell, list) and len(cell) == len(responses) for cell in outcomes.values()):
        raise UnusableRowError(f"{len(responses)} responses, and not as many outcomes")
    return [
        fields | {"response": response} | {name: cell[index] for name, cell in outcomes.items()}
        for index, response in enumerate(responses)
    ]


def _lists_responses(fields: Record) -> Sequence[str]:
    lists = (cell for name in RESPONSE_NAMES if isinstance(cell := fields.get(name), list))
    return next((cell for cell in lists if all(isinstance(each, str) and not role_of(each) for each in cell)), [])


def _gold(fields: Record, params: PrepareParams) -> object:
    names = names_for(params.answer_column, (*ANSWER_NAMES, *TEST_NAMES))
    # Beside a chat with a reply, `output` is that reply again.
    has_reply = not params.answer_column and "assistant" in map(role_of, messages_in(fields))
    others = {*outcome_columns(fields), *(REPLY_NAMES if has_reply else ())}
    return first_cell(fields, [name for name in (*names, "reward_model") if name not in others])


def _refuse_unread_verdicts(rows: Sequence[Row], cells: Sequence[Record], unused: Container[str]) -> None:
    """Logs with neither outcomes nor labels suit a judge. More often, they have one under a name of their own."""
    for row, own in zip(rows, cells, strict=True):
        fields = {name: cell for name, cell in own.items() if name in unused}
        if remedy := how_to_label(fields):
            raise InputError(f"{row.where}: no log has an outcome or a step label that prmflow reads. {remedy}")
        for path, cell in cells_in(fields):
            word = str(cell).lower()
            is_rating = isinstance(cell, int | float | list) or word in (*YES_OR_NO, "0", "1", "0.0", "1.0")
            if (OF_OUTCOMES.search(path) and is_rating) or (word in VERDICT_WORDS and word != "success"):
                raise InputError(
                    f"{row.where}: no log has an outcome, and `{path}` was not used. If it says whether a log passed, "
                    f"name it with `--set prepare.outcome_column={path}`. If it does not, rename or remove it."
                )


def _ends_in_a_result(fields: Record) -> bool:
    return list(map(role_of, messages_in(fields)[-1:])) == ["tool"] and not first_cell(fields, REPLY_NAMES)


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
