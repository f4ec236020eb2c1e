"""Reading code tasks in MBPP's two formats, HumanEval's and the user's own, and making one script of their tests."""

import ast
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.problem import LOGGED, Problem
from prmflow.core.progress import Progress
from prmflow.core.splitter import code_in, parse, starter, whole_program, with_plain_line_ends
from prmflow.data.collection import Collection, in_held_out_set
from prmflow.data.columns import TEST_NAMES, find_column
from prmflow.data.records import unpacked, unpacked_fields
from prmflow.data.rows import QUESTION_NAMES, RESPONSE_NAMES, Row, UnusableRowError, plain_fields
from prmflow.domains.code.sandbox import CORES, Sandbox

TEXT_NAMES = (*QUESTION_NAMES, "text", "description", "task")
SETUP_NAMES = ("test_imports", "test_setup_code")
REFERENCE_NAMES = ("solution", "canonical_solution", "code", "reference")

HUMANEVAL = "HumanEval"


def to_task(row: Row, params: PrepareParams) -> Problem:
    """Converts a row to a problem. The tests become its answer, so neither policy nor reward model sees them."""
    fields, (question_column, tests_column) = unpacked_fields(row), find_task_columns(row, params)
    if not (question := source_text(fields.pop(question_column)).strip()):
        raise UnusableRowError("no question")
    tests, reference = take_tests(fields, tests_column), take_reference(fields)
    responses = next((fields.pop(name) for name in RESPONSE_NAMES if name in fields), None)
    if logged := [
        text for each in (responses if isinstance(responses, list) else [responses]) if (text := source_text(each))
    ]:
        fields[LOGGED] = logged
    if reference:
        fields["solution"] = reference
    if not starter(question):
        # Tasks of one wording stay in one split, whatever their functions are called.
        fields["group"] = fields.get("group") or question.casefold()
        question = "\n".join([question, *_signatures(question, reference, tests)])
    return Problem(question, tests, fields)


def program_and_tests(row: Row) -> tuple[str, str]:
    """For `prmflow grade`. A row with no response has its reference graded, as in MBPP and HumanEval."""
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
    return whole_program(source_text(question), code_in(response)), tests


def find_task_columns(row: Row, params: PrepareParams) -> tuple[str, str]:
    """The names of the question column and the tests column."""
    question = find_column(row, "question", params.question_column, TEXT_NAMES)
    return question, find_column(row, "answer", params.answer_column, TEST_NAMES)


def take_tests(fields: dict[str, object], column: str) -> str:
    """Pops the row's tests and joins its set-up code to them, since that may use what the solution defines."""
    own = source_text(fields.pop(column))
    tests = "\n".join(filter(None, [*(source_text(fields.pop(name, None)) for name in SETUP_NAMES), own]))
    tests = with_call(tests, source_text(fields.get("entry_point")).strip())
    if reason := flaw(tests if own else ""):
        raise UnusableRowError(reason)
    return tests


def take_reference(fields: dict[str, object]) -> str:
    return code_in(next((text for name in REFERENCE_NAMES if (text := source_text(fields.pop(name, None)))), ""))


def source_text(value: object) -> str:
    """A text, or a list of them as lines. The first line's indentation is kept."""
    lines = value if isinstance(value, list) else [] if value is None or value != value else [value]
    if any(isinstance(line, dict | list) for line in lines):
        raise UnusableRowError("a list or object in place of text")
    return re.sub(r"\A\s*\n", "", with_plain_line_ends("\n".join(map(str, lines)))).rstrip()


def _signatures(question: str, reference: str, tests: str) -> Iterator[str]:
    """The signatures that the tests call. MBPP names its functions only in its tests, which must stay hidden."""
    used, module = names_in(tests), parse(reference)
    for each in module.body if module else []:
        if not isinstance(each, ast.FunctionDef | ast.ClassDef) or each.name not in used or f"{each.name}(" in question:
            continue
        if isinstance(each, ast.FunctionDef):
            yield f"Signature: {each.name}({ast.unparse(each.args)})"
        else:
            yield f"Signature: class {each.name}"


def with_call(tests: str, entry_point: str) -> str:
    """HumanEval's tests are a function `check`, which its harness calls with the function under test."""
    if not entry_point or not (module := parse(tests)):
        return tests
    defines = any(isinstance(each, ast.FunctionDef) and each.name == "check" for each in module.body)
    return f"{tests.rstrip()}\n\ncheck({entry_point})\n" if defines and "check" not in names_in(tests) else tests


def names_in(tests: str) -> set[str]:
    return {node.id for node in ast.walk(parse(tests) or ast.Pass()) if isinstance(node, ast.Name)}


def flaw(tests: str) -> str | None:
    """Why these tests would fail every program or silently skip some checks, or None if they are usable."""
    if (module := parse(tests)) is None:
        return "tests that are not valid Python"
    used = names_in(tests)
    for statement in module.body:
        match statement:
            case ast.FunctionDef(name="check") if "check" not in used:
                return "tests that define `check` and never call it (an `entry_point` column would)"
            case ast.FunctionDef(name=name, args=given) | ast.AsyncFunctionDef(name=name, args=given):
                if name.startswith("test") and name not in used and len(given.args) > len(given.defaults):
                    return f"a test that needs arguments, which nothing gives it ({name})"
            case ast.Expr(ast.Compare() | ast.Call(ast.Name("print"), [ast.Compare()])):
                return f"a comparison with no `assert` (line {statement.lineno} of its tests)"
    if not module.body:
        return "no tests"
    return None if any(map(_is_run, module.body)) else "tests of which nothing runs"


def _is_run(statement: ast.stmt) -> bool:
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return name.startswith("test")
        case ast.ClassDef(name=name, bases=bases):
            return name.startswith("Test") or any("TestCase" in ast.unparse(base) for base in bases)
        case ast.Assign() | ast.AnnAssign() | ast.Expr():
            return any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return not isinstance(statement, ast.Import | ast.ImportFrom)


def faults_of_tests(tasks: Sequence[Problem], sandbox: Sandbox) -> Iterator[str | None]:
    """For each task, why its tests cannot be trusted, if so."""

    def fault(task: Problem) -> str | None:
        if task.worked_solution:
            verdict = sandbox.run(whole_program(task.question, task.worked_solution), task.answer)
            if not verdict.passed:
                return f"a reference that fails its own tests ({verdict.reason})"
        is_vacuous = sandbox.run(whole_program(task.question, ""), task.answer).passed
        return "tests that pass with no solution" if is_vacuous else None

    with Progress("check the tests", len(tasks), "tasks") as progress, ThreadPoolExecutor(CORES) as pool:
        for found in pool.map(fault, tasks):
            progress.advance()
            yield found


def is_humaneval(fields: dict[str, object]) -> bool:
    return str(fields.get("task_id")).startswith(f"{HUMANEVAL}/")


def set_humaneval_aside(collection: Collection, params: PrepareParams) -> None:
    """Moves HumanEval tasks to a held-out set wherever their file is, since it has no training split."""
    if benchmark := [in_held_out_set(task, HUMANEVAL) for task in collection.problems if is_humaneval(task.extra)]:
        collection.held_out[HUMANEVAL] = Collection(benchmark)
    collection.problems = [task for task in collection.problems if not is_humaneval(task.extra)]
    if not collection.problems:
        raise InputError(
            f"There is no code task to train on{', since HumanEval is only evaluated on' if benchmark else ''}. Put "
            f"MBPP or tasks of your own into {params.data}, or name a data set in prepare.hub."
        )
