"""Annotators, objectives, domains and searches: the built-in ones by name, and loading any by its import path.

A new one takes a module and a line here. It is loaded as a user's plugin is, so it gets the same checks, and only the
methods that a run uses are imported.
"""

import ast
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from prmflow.core.errors import InputError
from prmflow.core.files import file_digest

INSTALLED = "plugins.lock"
"""A file of digests that DVC tracks in place of installed plugins, whose paths differ between machines."""

ANNOTATORS = {
    "omegaprm": "prmflow.annotators.omegaprm:OMEGAPRM",
    "adaptive": "prmflow.annotators.adaptive:ADAPTIVE_SEARCH",
    "every_step": "prmflow.annotators.monte_carlo:EVERY_STEP",
    "mcts": "prmflow.annotators.monte_carlo:MCTS",
    "outcome": "prmflow.annotators.monte_carlo:OUTCOME",
    "teacher": "prmflow.annotators.labellers:TEACHER",
    "judge": "prmflow.annotators.labellers:JUDGE",
    "consensus": "prmflow.annotators.labellers:CONSENSUS",
    "mutation": "prmflow.annotators.mutation:MUTATION",
}

OBJECTIVES = {
    "chain": "prmflow.training.objective:CHAIN",
    "soft": "prmflow.training.objective:SOFT",
    "hard": "prmflow.training.objective:HARD",
    "visit_weighted": "prmflow.training.objective:VISIT_WEIGHTED",
    "pairwise": "prmflow.training.objective:PAIRWISE",
    "three_class": "prmflow.training.objective:THREE_CLASS",
    "outcome": "prmflow.training.objective:OUTCOME_ONLY",
}

DOMAINS = {
    "math": "prmflow.domains.math.problems:MathDomain",
    "code": "prmflow.domains.code.programs:CodeDomain",
}

SEARCHES = {
    "beam": "prmflow.search.methods:beam",
    "dvts": "prmflow.search.methods:dvts",
    "mcts": "prmflow.search.methods:mcts",
    "hgs": "prmflow.search.methods:hgs",
    "best_of_n": "prmflow.search.methods:best_of_n",
}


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


def local_sources(root: Path, path: str) -> list[Path]:
    """The plugin's files in the workspace, and those there that they import. Empty if it is installed."""
    sources, names = list[Path](), [_package(path)]
    for name in names:
        own = list(filter(Path.is_file, [root / f"{name}.py", *sorted((root / name).rglob("*.py"))]))
        sources += own
        names += sorted({imported for file in own for imported in _imports(file)} - set(names))
    return sources


def installed_digest(path: str) -> str | None:
    """A hash of the Python files in an installed plugin's whole package."""
    if (spec := find_spec(_package(path))) is None:
        return None
    folders = map(Path, spec.submodule_search_locations or [])
    sources = sorted(file for folder in folders for file in folder.rglob("*.py")) or [Path(spec.origin or "")]
    return file_digest(*filter(Path.is_file, sources))


def _package(path: str) -> str:
    return path.partition(":")[0].partition(".")[0]


def _imports(file: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # Loading the plugin reports it.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (_package(alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield _package(node.module)
