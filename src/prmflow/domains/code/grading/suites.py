"""Turning a task's tests into one script, and detecting tests that cannot work."""

import ast

from prmflow.core.syntax import parse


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
