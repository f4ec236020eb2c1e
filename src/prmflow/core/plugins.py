"""The user's own domain, annotator or search, by import path."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from prmflow.core.errors import InputError


def load_plugin(path: str, parameter: str) -> Any:
    """`path` is `module:name`. The module is installed, or lies in the current folder, which is the workspace."""
    module, _, name = path.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        plugin = getattr(import_module(module), name, None)
    except (ImportError, AttributeError, SyntaxError, TypeError) as error:
        raise InputError(
            f"{parameter} is {path}, which cannot be imported ({error}). Put the module into the workspace, or "
            "install it."
        ) from None
    if plugin is None:
        raise InputError(
            f"{parameter} is {path}, which cannot be imported: {module} has no {name}. Check its spelling."
        )
    if not callable(plugin):
        raise InputError(f"{parameter} is {path}, which cannot be called. Name a function or a class.")
    return plugin
