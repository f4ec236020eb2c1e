"""Removing the demo code that a model often appends to its program, so that only the task's tests judge it."""

import ast
import re

from prmflow.core.syntax import parse

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
READS_INPUT = re.compile(r"(?<![\w.])input\(|\b(?:stdin|argv)\b|\b(?:unittest\.main|doctest\.testmod)\(")


def without_demo(program: str, tests: str) -> str | None:
    """The program without statements that read input or call it, unless they are needed. None if there are none."""
    shown = program if parse(program) else program.partition("\n>>> ")[0]
    if (module := parse(shown)) is None:
        return None
    definitions = [each for each in module.body if isinstance(each, DEFINITIONS)]
    needed = set[str]().union(*map(_free_names, [*definitions, parse(tests) or ast.Pass()]))
    tried, kept = {each.name for each in definitions}, []
    try:
        for statement in module.body:
            if not isinstance(statement, DEFINITIONS) and _is_demo(statement, tried, needed):
                tried |= _set_names(statement)
            else:
                kept.append(statement)
        return ast.unparse(ast.Module(kept, [])) if len(kept) < len(module.body) or shown != program else None
    except RecursionError:
        return None


def _is_demo(statement: ast.stmt, tried: set[str], needed: set[str]) -> bool:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return False
    if READS_INPUT.search(ast.unparse(statement)):
        return True
    called = {ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)}
    # `total = total([1, 2])` is a demonstration, and `total = cache(total)` is part of the program.
    return not _names(statement, ast.Load).isdisjoint(tried) and needed.isdisjoint(_set_names(statement) - called)


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def _free_names(node: ast.AST) -> set[str]:
    arguments = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    return _names(node, ast.Load) - _names(node, ast.Store) - arguments


def _set_names(statement: ast.stmt) -> set[str]:
    """The names that a statement assigns to, including through an item or an attribute."""
    parts = [
        each.value
        for each in ast.walk(statement)
        if isinstance(each, ast.Subscript | ast.Attribute) and isinstance(each.ctx, ast.Store)
    ]
    return _names(statement, ast.Store).union(*(_names(each, ast.Load) for each in parts))
