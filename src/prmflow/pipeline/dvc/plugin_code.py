"""The plugins that parameters name, and the files that their code is in."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from prmflow.config.params import Params
from prmflow.config.section import IMPORT_PATH
from prmflow.core.files import file_digest


def plugin_paths(params: Params) -> list[tuple[str, str]]:
    """(parameter, import path) for each plugin in use."""
    choices = [
        ("domain", params.domain),
        ("annotate.method", params.annotate.method),
        ("train.loss", params.train.loss),
    ]
    choices += [("search.method", method) for method in params.search.methods]
    return [(parameter, choice) for parameter, choice in choices if IMPORT_PATH.fullmatch(choice)]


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
