"""The tests of a task, as one script."""

import ast

from prmflow.programs.source import parse

DECLARATIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


def with_call(tests: str, entry_point: str) -> str:
    """HumanEval's tests are a function `check`, which its harness calls with the function under test."""
    if not entry_point or not (module := parse(tests)):
        return tests
    defines = any(isinstance(each, ast.FunctionDef) and each.name == "check" for each in module.body)
    return f"{tests.rstrip()}\n\ncheck({entry_point})\n" if defines and "check" not in names_in(tests) else tests


def names_in(tests: str) -> set[str]:
    return {node.id for node in ast.walk(parse(tests) or ast.Pass()) if isinstance(node, ast.Name)}


def flaw(tests: str) -> str | None:
    """What would make every program fail these tests, or pass them unseen."""
    if (module := parse(tests)) is None:
        return "tests that are not valid Python"
    if not module.body:
        return "no tests"
    return None if any(map(_is_run, module.body)) else "tests that define a check and never call it"


def _is_run(statement: ast.stmt) -> bool:
    match statement:
        case ast.FunctionDef(name=name, args=arguments):
            return name.startswith("test") and not arguments.args
        case ast.ClassDef(name=name, bases=bases):
            return name.startswith("Test") or any("TestCase" in ast.unparse(base) for base in bases)
        case ast.Assign() | ast.AnnAssign() | ast.Expr():
            return any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return not isinstance(statement, DECLARATIONS)
