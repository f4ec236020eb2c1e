"""Parsing untrusted Python source."""

import ast
import warnings
from threading import Lock

# The warnings filter is shared by all threads.
_parsing = Lock()


def parse(source: str) -> ast.Module | None:
    """None if `source` is not Python. Parsing runs nothing."""
    try:
        with _parsing, warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
