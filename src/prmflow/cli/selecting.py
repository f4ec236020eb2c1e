"""`prmflow select`."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from prmflow.core.concurrency import for_each
from prmflow.core.context import own_text
from prmflow.core.errors import InputError
from prmflow.core.files import Record, atomic_write
from prmflow.core.progress import Progress, clear_line, counted, note
from prmflow.core.steps import MAX_STEPS
from prmflow.data.chat.messages import CUT_OFF
from prmflow.data.chat.replies import Reply, replies_in
from prmflow.data.chat.solutions import HOW_TO_GIVE, id_of
from prmflow.data.naming import with_named_columns
from prmflow.data.rows import Row, UnusableRowError, normalize_name, plain_fields
from prmflow.data.sources import read_each_row
from prmflow.domains.domain import Domain
from prmflow.domains.grading import grade_against, stated_answer
from prmflow.domains.math.domain import MathDomain
from prmflow.pipeline.workspace import params_of
from prmflow.registry.choice import ModelChoice
from prmflow.reward.batcher import Batcher
from prmflow.search.selection import Candidate, Group, Selector

SOLUTIONS_AT_ONCE = 32


class _Entry(NamedTuple):
    id: Any
    reply: Reply
    gold: object


def select(file: Path, choice: ModelChoice, selector: Selector, output: Path | None) -> None:
    """Reads the file twice. The first time it counts each problem's solutions, so that they need not be adjacent."""
    if selector.to not in ("sft", "dpo"):
        raise InputError(f"--to is sft or dpo, and got {selector.to!r}.")
    if selector.to == "sft" and selector.min_gap:
        raise InputError("--min-gap is between the two solutions of a pair. Leave it out, or give --to dpo.")
    if output and (output.is_dir() or output.resolve() == file.resolve() or output.suffix not in (".jsonl", ".json")):
        raise InputError(f"--output is {output}. Name a .jsonl file other than the one that is read.")
    piped, columns = None if file.is_file() else list(read_each_row(file)), params_of(choice.workspace).prepare

    def entries(errors: list[str]) -> Iterator[_Entry]:
        rows = (with_named_columns(row, columns) for row in piped or read_each_row(file))
        return _entries(rows, selector.answer_column, errors)

    errors: list[str] = []
    sizes = Counter(each.reply.key for each in entries(errors))
    if not sizes:
        raise InputError(errors[0] if errors else f"{file} is empty. {HOW_TO_GIVE}")

    solutions, problems = sizes.total(), len(sizes)
    with _writer(output) as write:
        rows = asyncio.run(_select(entries([]), sizes, choice, selector, write))
    read = f"{counted(solutions, 'solutions')} to {counted(problems, 'problems')}"
    note(f"Kept {solutions - selector.left_out.total()} of {read}, in {counted(rows, 'rows')}.")
    for reason, count in (+selector.left_out).most_common():
        note(f"  Left out {count}: {reason}.")
    if not rows:
        note("warning: nothing was selected. Lower --min-score or --min-gap, or give more solutions to a problem.")
    if errors:
        raise InputError(f"{counted(len(errors), 'rows')} could not be read. The first is {errors[0]}")


async def _select(
    entries: Iterable[_Entry],
    due: Counter[str],
    choice: ModelChoice,
    selector: Selector,
    write: Callable[[Record], None],
) -> int:
    """A problem is written, and forgotten, once all that are `due` of it have been scored."""
    groups, rows, domain = dict[str, Group](), 0, MathDomain()

    async def score(entry: _Entry) -> tuple[str, Candidate | str]:
        return entry.reply.key, await _candidate(entry, scorer, domain)

    def collect(scored: tuple[str, Candidate | str]) -> None:
        nonlocal rows
        key, candidate = scored
        if isinstance(candidate, str):
            selector.left_out[candidate] += 1
        else:
            groups.setdefault(key, Group(candidate, candidate)).add(candidate)
        due[key] -= 1
        if not due[key] and key in groups and (row := selector.select(groups.pop(key))):
            write(row)
            rows += 1
        progress.advance()

    async with choice.open_backend() as backend:
        scorer = Batcher(backend)
        with Progress("select", due.total(), "solutions") as progress:
            await for_each(entries, score, collect, SOLUTIONS_AT_ONCE, backlog=2)
    return rows


async def _candidate(entry: _Entry, scorer: Batcher, domain: Domain) -> Candidate | str:
    """The scored completion, or why it has no score."""
    reply = entry.reply
    unscored = Candidate(entry.id, reply.prompt, reply.completion, reply.tools, 0.0)
    if reply.fields.get("finish_reason") in CUT_OFF:
        return "cut off, by their `finish_reason`"
    try:
        chat, first = reply.read(scorer.scoring.split)
    except UnusableRowError:
        return "with no step under the model's rule"
    if entry.gold is not None:
        answer = stated_answer(list(map(own_text, chat.steps[first:])), domain)
        if answer is None or not await asyncio.to_thread(grade_against, entry.gold, answer, domain):
            return unscored._replace(is_wrong=True)
    [probabilities] = await scorer.probabilities([(chat.question, chat.steps[:MAX_STEPS])])
    is_whole = chat.is_reply and not chat.awaits_tool  # One that calls a tool will go on.
    score = scorer.scoring.read(probabilities.after(first), len(chat.steps) - first, is_whole).score
    return "longer than the model's context" if score is None else unscored._replace(score=score)


def _entries(rows: Iterable[Row], answer_column: str | None, errors: list[str]) -> Iterator[_Entry]:
    for row in rows:
        try:
            if row.fault:
                raise InputError(row.fault)
            gold = plain_fields(row).get(normalize_name(answer_column)) if answer_column else None
            if answer_column and (gold is None or not str(gold).strip()):
                raise InputError(f"{row.where}: it has no gold answer in {answer_column!r}. Check --answer-column.")
            yield from [_Entry(id_of(row), reply, gold) for reply in replies_in(row)]
        except UnusableRowError as reason:
            errors.append(f"{row.where}: it has {reason}. {HOW_TO_GIVE}")
        except InputError as error:
            errors.append(str(error))


@contextmanager
def _writer(output: Path | None) -> Iterator[Callable[[Record], None]]:
    def show(row: Record) -> None:
        clear_line()
        print(json.dumps(row, default=str), flush=True)

    if output is None:
        yield show
        return
    with atomic_write(output) as draft, draft.open("w", encoding="utf-8") as file:
        yield lambda row: print(json.dumps(row, default=str), file=file)
