"""Parsing Python source that nobody has vouched for."""

import ast
import warnings
from threading import Lock

# The filter of warnings is one for all threads.
_parsing = Lock()


def parse(source: str) -> ast.Module | None:
    """None if `source` is not Python. Parsing runs nothing."""
    try:
        with _parsing, warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
