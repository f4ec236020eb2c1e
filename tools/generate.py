"""Writes the checkout's files that follow from the code. `make generated` runs it, and a test checks its work."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

import grimp
from pydantic import BaseModel

from prmflow.config.document import list_presets, load_preset, render, validate
from prmflow.config.params import Params
from prmflow.config.plugins import ANNOTATORS, DOMAINS, OBJECTIVES, SEARCHES
from prmflow.core.files import write_text
from prmflow.workspace.creation import DEPLOYMENT
from prmflow.workspace.dvc.dependencies import READERS

ROOT = Path(__file__).parents[1]
NOTICE = "Written by `make generated` from {source}."
METHODS = {"domain": DOMAINS, "annotate.method": ANNOTATORS, "train.loss": OBJECTIVES, "search.method": SEARCHES}
CHECKS = ("prmflow.workspace.needs", "prmflow.workspace.preflight")
"""They read every method's record, and shape no output."""

PARAMETERS_INTRODUCTION = """\
# Parameters

`params.yaml` holds every parameter. Edit the file, or use `--set`, which checks a change before it writes it:
`prmflow run --set train.epochs=3`. Values are YAML, so a list is `--set 'runtime.urls=[http://127.0.0.1:8000]'`.
Relative paths start at the workspace.

Changing a parameter reruns the stage that its section is named after, and the stages that depend on it. `domain`,
`code` and `policy` affect every stage that uses them. `registry` and `runtime` rerun nothing. Do not delete the keys
that `prmflow init` wrote, because DVC cannot track a default.

The last column lists the presets that change the default.
"""


def checkout_pipeline() -> str:
    """A workspace's dvc.yaml, in which each stage also depends on the code that it imports."""
    graph = grimp.build_graph("prmflow", "stages", exclude_type_checking_imports=True, cache_dir=None)
    for module in CHECKS:
        graph.remove_module(module)

    def with_code(match: re.Match[str]) -> str:
        roots = {f"stages.{match['stage']}", *_loaded_by_name(match["stage"])}
        modules = roots.union(*map(graph.find_upstream_modules, roots))
        return match[0] + "".join(f"{match['indent']}- {path}\n" for path in _paths(modules))

    template = ROOT / "src/prmflow/workspace/pipeline.yaml"
    stage = r"prmflow\.stages\.(?P<stage>\w+).*\n +deps:\n(?:(?P<indent> +)- .*\n)+"
    notice = NOTICE.format(source=f"{template.relative_to(ROOT)} and the stages' imports")
    return f"# {notice}\n" + re.sub(stage, with_code, template.read_text())


def _loaded_by_name(stage: str) -> set[str]:
    """The modules that a stage uses, and that no import leads to."""
    paths = [path for parameter, table in METHODS.items() if stage in READERS[parameter] for path in table.values()]
    if stage == "train":  # It runs in processes of its own.
        paths.append("prmflow.training.rank")
    return {path.partition(":")[0] for path in paths}


def _paths(modules: set[str]) -> list[str]:
    """The modules' files, with a folder in place of all that it holds."""
    stems = [ROOT / module.replace("prmflow", "src.prmflow", 1).replace(".", "/") for module in modules]
    files = {stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py") for stem in stems}
    folders = {file.parent for file in files}
    whole = {each for each in folders if set(each.glob("*.py")) - {each / "__init__.py"} <= files}
    return sorted(str(path.relative_to(ROOT)) for path in whole | {each for each in files if each.parent not in whole})


def parameters_page() -> str:
    presets = {name: validate(load_preset(name)) for name in list_presets()}
    header = "| Parameter | Default | Meaning | Presets |\n|---|---|---|---|"
    lines = [f"<!-- {NOTICE.format(source='src/prmflow/config/params.py')} -->", PARAMETERS_INTRODUCTION, header]
    for row in _rows(Params(), dict(presets), ""):
        lines.append(row if row.startswith("|") else f"{row}\n\n{header}")
    return "\n".join(lines) + "\n"


def _rows(section: BaseModel, presets: dict[str, BaseModel], prefix: str) -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        default, values = getattr(section, name), {preset: getattr(each, name) for preset, each in presets.items()}
        if isinstance(default, BaseModel):
            if not prefix:
                yield f"\n## {name}\n\n{default.__doc__}"
            yield from _rows(default, values, f"{prefix}{name}.")
            continue
        meaning = field.description or f"Version of the {name} stage."
        if get_origin(field.annotation) is Literal and len(choices := get_args(field.annotation)) > 1:
            meaning += f" One of {', '.join(map(_code, choices))}."
        changes = ", ".join(f"{preset}: {_code(value)}" for preset, value in values.items() if value != default)
        yield f"| `{prefix}{name}` | {_code(default)} | {meaning} | {changes} |"


def _code(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    write_text(ROOT / "dvc.yaml", checkout_pipeline())
    write_text(ROOT / "prefect.yaml", DEPLOYMENT.read_text(encoding="utf-8"))
    write_text(ROOT / "docs/parameters.md", parameters_page())
    write_text(ROOT / "params.yaml", render(validate(load_preset("demo"))))
