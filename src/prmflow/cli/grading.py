"""`prmflow grade`."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path

from prmflow.config.document import validate
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.progress import Progress, clear_line, note
from prmflow.data.cells import unpacked
from prmflow.data.rows import Row, UnusableRowError, plain_fields
from prmflow.data.sources import read_json_objects
from prmflow.domains import CodeDomain, Domain, get_domain
from prmflow.domains.code.grading.sandbox import CORES
from prmflow.domains.code.reading import TEST_NAMES, TEXT_NAMES, source_text, take_reference, take_tests
from prmflow.domains.code.steps import code_in, whole_program
from prmflow.domains.grading import stated_answer
from prmflow.pipeline.workspace import Workspace, params_of

Check = Callable[[], Record]


def grade(file: Path, domain_name: str | None, sandbox: str | None) -> None:
    """Reads the whole file first, so that a bad row stops it before any verdict is printed."""
    workspace = Workspace.find()
    document = params_of(workspace).model_dump(include={"domain", "code", "runtime"})
    document["domain"] = domain_name or document["domain"]
    document["runtime"] = {"sandbox": sandbox or document["runtime"]["sandbox"]}
    if not (rows := list(read_json_objects(file))):
        raise InputError(f"{file} is empty. Give one JSON object a line, with a `response` and its `gold` or `tests`.")
    with chdir(workspace.root if workspace else "."):
        domain = get_domain(validate(document))
    checks = [_code_check(row, domain) if isinstance(domain, CodeDomain) else _check(row, domain) for row in rows]

    right = timeouts = 0
    with Progress("grade", len(checks), "responses") as progress, ThreadPoolExecutor(CORES) as pool:
        for verdict in pool.map(lambda check: check(), checks):
            clear_line()
            print(json.dumps(verdict), flush=True)
            right += verdict["correct"]
            timeouts += bool(verdict.get("timed_out"))
            progress.advance()
    note(f"grade: {right} of {len(checks)} are right." + f" On {timeouts} the grader timed out." * bool(timeouts))


def _check(row: Row, domain: Domain) -> Check:
    fields = plain_fields(row)
    gold, response = fields.get("gold"), fields.get("response")
    if isinstance(gold, bool) or not isinstance(gold, str | int | float) or not str(gold).strip():
        remedy = " For `tests`, give --domain code." * any(name in fields for name in TEST_NAMES)
        raise InputError(f"{row.where}: `gold` must be the right answer, as text. Found: {gold!r:.60}.{remedy}")
    if not isinstance(response, str):
        raise InputError(f"{row.where}: `response` must be the solution, as text. Found: {response!r:.60}")

    def check() -> Record:
        answer = stated_answer([response], domain)
        correct = answer is not None and domain.grade(domain.extract(str(gold)) or str(gold), answer)
        return {"correct": bool(correct), "answer": answer, "timed_out": correct is None}

    return check


def _code_check(row: Row, domain: CodeDomain) -> Check:
    """A row with no response has its reference graded, so MBPP and HumanEval can be given as they are."""
    fields = plain_fields(row)
    if (column := next((name for name in TEST_NAMES if name in fields), None)) is None:
        raise InputError(f"{row.where}: found no `tests` among {list(fields)!s:.200}. Give them as Python source.")
    try:
        fields[column] = unpacked(fields[column])
        tests = take_tests(fields, column)
        response = fields.get("response", fields.get("completion", take_reference(fields) or None))
    except UnusableRowError as reason:
        raise InputError(
            f"{row.where} has {reason}. Give `tests` as a Python script that fails a wrong program."
        ) from None
    if not isinstance(response, str):
        raise InputError(f"{row.where}: `response` must be the program, as text. Found: {response!r:.60}")
    question = next((fields[name] for name in TEXT_NAMES if isinstance(fields.get(name), str)), "")
    return partial(_run, domain, whole_program(source_text(question), code_in(response)), tests)


def _run(domain: CodeDomain, program: str, tests: str) -> Record:
    verdict = domain.verdict(program, tests)
    return {"correct": verdict.passed, "reason": verdict.reason or None}
