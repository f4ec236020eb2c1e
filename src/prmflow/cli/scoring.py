"""`prmflow score`."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import Progress, clear_line, counted, note
from prmflow.core.splitter import BY_TURN
from prmflow.data.chat.solutions import HOW_TO_GIVE, id_of, read_solution, solution_fields
from prmflow.data.naming import with_named_columns
from prmflow.data.rows import Row, UnusableRowError
from prmflow.data.sources import read_each_row
from prmflow.pipeline.workspace import Workspace, params_of
from prmflow.registry.choice import ModelChoice
from prmflow.reward.batcher import Batcher
from prmflow.reward.results import result_of

ROWS_AT_ONCE, CHARACTERS_AT_ONCE = 32, 2**15
"""A batch ends at either, so that results keep coming while long logs are scored."""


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
                    note(
                        f"This model saved no rule for steps, so responses are cut by {scorer.scoring.splitter.steps}."
                    )
                progress = stack.enter_context(Progress("score", 0, "rows"))
            results = await asyncio.gather(*(_result(row, scorer) for row in rows))
            clear_line()
            print("\n".join(json.dumps(result, default=str) for result in results), flush=True)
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
