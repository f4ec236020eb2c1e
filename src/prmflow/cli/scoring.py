"""The commands that use a model on the user's solutions or question: `prmflow score`, `select` and `solve`."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from prmflow.config.params import Params
from prmflow.core.concurrency import for_each
from prmflow.core.errors import InputError, RunError
from prmflow.core.files import Record, atomic_write
from prmflow.core.progress import Progress, clear_line, counted, note
from prmflow.core.splitter import BY_TURN
from prmflow.core.steps import MAX_STEPS, own_text, strip_blank_lines
from prmflow.data.chat.messages import CUT_OFF
from prmflow.data.chat.solutions import HOW_TO_GIVE, Reply, id_of, read_solution, replies_in, solution_fields
from prmflow.data.columns import with_named_columns
from prmflow.data.rows import Row, UnusableRowError, normalize_name, plain_fields
from prmflow.data.sources import read_each_row
from prmflow.domains.domain import get_domain
from prmflow.domains.grading import grade_against, stated_answer
from prmflow.model.batcher import Batcher
from prmflow.model.scores import result_of
from prmflow.registry.choice import ModelChoice
from prmflow.search.explorer import Candidate
from prmflow.search.selection import Group, Option, Selector
from prmflow.serving.shaping import grading_domain
from prmflow.workspace.folder import Workspace, params_of
from prmflow.workspace.models import solve_question
from prmflow.workspace.needs import refuse_conflicts

ROWS_AT_ONCE, CHARACTERS_AT_ONCE = 32, 2**15
"""A batch ends at either, so that results keep coming while long logs are scored."""
SOLUTIONS_AT_ONCE = 32

_Writer = Callable[[Record], None]


def choose(
    model: str | None, layout: str | None, step_tag: str | None, precision: str | None, engine: str
) -> ModelChoice:
    return ModelChoice(Workspace.find(), model, layout, step_tag, precision, engine).or_pulled()


def score(file: Path, choice: ModelChoice) -> None:
    counts, first_error = asyncio.run(_print_results(file, choice))
    if not counts["rows"]:
        raise InputError(f"{file} is empty. {HOW_TO_GIVE}")
    if counts["unscored"]:
        rows = counted(counts["unscored"], "rows")
        note(f"warning: the model's context ended inside {rows}, whose `score` is null. See `unscored`.")
    if first_error:
        raise InputError(f"{counts['error']} of {counts['rows']} rows could not be scored. The first is {first_error}")


async def _print_results(file: Path, choice: ModelChoice) -> tuple[Counter[str], str | None]:
    counts, first_error, scorer = Counter[str](), None, None
    columns = params_of(choice.workspace).prepare
    async with AsyncExitStack() as stack:
        for rows in _batches(with_named_columns(row, columns) for row in read_each_row(file)):
            # A file of the wrong kind is refused without the wait for a model.
            if scorer is None and any(map(_is_solution, rows)):
                scorer = Batcher(await stack.enter_async_context(choice.open_backend()))
                if not scorer.scoring.steps and any(row.fields.get("steps") is None for row in rows if not row.fault):
                    rule = scorer.scoring.splitter.steps
                    note(f"This model saved no rule for steps, so responses are cut by {rule}.")
                progress = stack.enter_context(Progress("score", 0, "rows"))
            results = await asyncio.gather(*(_result(row, scorer) for row in rows))
            _print_rows(*results)
            counts.update(key for each in results for key in ("error", "unscored") if each.get(key))
            counts["rows"] += len(rows)
            first_error = first_error or next((each["error"] for each in results if "error" in each), None)
            if scorer:
                progress.advance(len(rows))
    return counts, first_error


async def _result(row: Row, scorer: Batcher | None) -> Record:
    named = {"id": id_of(row)}
    if row.fault:
        return named | {"error": row.fault}
    try:
        solution = read_solution(solution_fields(row), scorer.scoring.split if scorer else BY_TURN)
        assert scorer is not None
        [probabilities] = await scorer.probabilities([(solution.question, solution.steps)])
    except UnusableRowError as reason:
        return named | {"error": f"{row.where}: it has {reason}. {HOW_TO_GIVE}"}
    except InputError as error:
        return named | {"error": f"{row.where}: {str(error).removeprefix(f'{row.where}: ')}"}
    if solution.steps and not probabilities.positive:
        cause = "the problem and its first step have more tokens than the model reads"
        return named | {"error": f"{row.where}: {cause}. Shorten them, or train on a backbone with a longer context."}
    return named | result_of(solution.steps, probabilities, scorer.scoring, solution.is_reply, solution.turns_from())


def _is_solution(row: Row) -> bool:
    with suppress(UnusableRowError, InputError):
        return bool(read_solution(solution_fields(row), BY_TURN))
    return False


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch, size = list[Row](), 0
    try:
        for row in rows:
            batch.append(row)
            size += len(str(row.fields))
            if len(batch) == ROWS_AT_ONCE or size >= CHARACTERS_AT_ONCE:
                yield batch
                batch, size = [], 0
    except InputError:  # The rows before a fault that ends the file are still scored.
        if batch:
            yield batch
        raise
    if batch:
        yield batch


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
    entries: Iterable[_Entry], due: Counter[str], choice: ModelChoice, selector: Selector, write: _Writer
) -> int:
    """A problem is written, and forgotten, once all that are `due` of it have been scored."""
    groups, rows = dict[str, Group](), 0

    async def score(entry: _Entry) -> tuple[str, Option | str]:
        return entry.reply.key, await _candidate(entry, scorer)

    def collect(scored: tuple[str, Option | str]) -> None:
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


async def _candidate(entry: _Entry, scorer: Batcher) -> Option | str:
    """The scored completion, or why it has no score."""
    reply = entry.reply
    unscored = Option(entry.id, reply.prompt, reply.completion, reply.tools, 0.0)
    if reply.fields.get("finish_reason") in CUT_OFF:
        return "cut off, by their `finish_reason`"
    try:
        chat, first = reply.read(scorer.scoring.split)
    except UnusableRowError:
        return "with no step under the model's rule"
    if entry.gold is not None:
        domain = grading_domain(scorer.scoring.domain)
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
def _writer(output: Path | None) -> Iterator[_Writer]:
    if output is None:
        yield _print_rows
        return
    with atomic_write(output) as draft, draft.open("w", encoding="utf-8") as file:
        yield lambda row: print(json.dumps(row, default=str), file=file)


def _print_rows(*rows: Record) -> None:
    clear_line()
    print("\n".join(json.dumps(row, default=str) for row in rows), flush=True)


def solve(question: str, choice: ModelChoice) -> None:
    if not question.strip():
        raise InputError("The question is empty. Give it in quotes, as one argument.")
    params = refuse_conflicts(params_of(choice.workspace))
    if (best := asyncio.run(_solve(question.strip(), choice, params))) is None:
        raise RunError("The policy wrote no usable step. Raise policy.max_tokens or search.candidates.")
    scores = [f"{each:.2f}" for each in best.scored.scores[: len(best.steps) - best.unread]]
    for step, step_score in zip_longest(best.steps, scores, fillvalue="   -"):
        print(f"{step_score}  {strip_blank_lines(step)}".replace("\n", "\n      "))
    if best.unread:
        note("warning: this solution is longer than the reward model's context, so its ending was not checked.")
    if not best.answer:
        print("No answer within the limits under `search` in params.yaml.")
    elif not get_domain(params).is_preformatted:
        print(f"Answer: {best.answer}")


async def _solve(question: str, choice: ModelChoice, params: Params) -> Candidate | None:
    async with choice.open_backend(incremental=True) as backend:
        note(f"Searching with the policy {params.policy.model}")
        return await solve_question(question, backend, params)
