"""Loading an annotator, an objective, a domain or a search by its name or import path."""

import sys
import traceback
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from prmflow.core.errors import InputError


def load_method(choice: str, built_in: Mapping[str, str], parameter: str, workspace: Path | None) -> Any:
    """`choice` is a key of `built_in`, or the `module:name` of a module that is installed or lies in the workspace."""
    module, _, name = built_in.get(choice, choice).partition(":")
    if choice in built_in:
        return getattr(import_module(module), name)
    if (folder := str(workspace or Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        plugin = getattr(import_module(module), name, None)
    except ImportError as error:
        raise InputError(
            f"{parameter} is {choice}, which cannot be imported ({error}). Check its spelling, and put the module into "
            "the workspace or install it."
        ) from None
    except Exception as error:
        cause = "".join(traceback.format_exception(error, limit=-1, chain=False)[1:]).rstrip()
        raise InputError(f"{parameter} is {choice}, which cannot be imported. Fix this error:\n{cause}") from None
    if plugin is None:
        raise InputError(
            f"{parameter} is {choice}, which cannot be imported: {module} has no {name}. Check its spelling."
        )
    return plugin


def require_callable(plugin: Any, choice: str, parameter: str) -> Any:
    if not callable(plugin):
        raise InputError(f"{parameter} is {choice}, which cannot be called. Name a function or a class.")
    return plugin
