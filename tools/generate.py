"""Writes the checkout's files that follow from the code. `make generated` runs it, and a test checks its work."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from prmflow.config.document import load_preset, validate
from prmflow.config.params import Params
from prmflow.core.files import write_text
from prmflow.workspace.creation import DEPLOYMENT, params_text

ROOT = Path(__file__).parents[1]
NOTICE = "Written by `make generated` from {source}."

PACKAGES = {
    "prepare": ("core", "data", "domains"),
    "generate": ("domains", "sampling"),
    "annotate": ("annotators", "domains", "sampling"),
    "train": ("model", "training"),
    "evaluate": ("evaluation", "model", "workspace/results.py"),
    "search": ("evaluation", "search"),
}
"""Those that do each stage's work. A change elsewhere that alters results raises a number in `Algorithms`."""

PARAMETERS_INTRODUCTION = """\
# Parameters

A new `params.yaml` has the parameters that its preset's methods use, and you can add any other. Edit the file, or use
`--set`, which checks a change before it writes it: `prmflow run --set prepare.limit.train=200`.
Values are YAML, so a list is `--set 'runtime.urls=[http://127.0.0.1:8000]'`.
Relative paths start at the workspace.

Changing a parameter reruns the stage that its section is named after, and the stages that depend on it. `domain`,
`code` and `policy` affect every stage that uses them. `registry` and `runtime` rerun nothing. Do not delete the keys
that `prmflow init` wrote, because DVC looks for them.
"""


def checkout_pipeline() -> str:
    """A workspace's dvc.yaml, in which each stage also depends on its code."""

    def with_code(match: re.Match[str]) -> str:
        paths = [f"stages/{match['stage']}.py", *(f"src/prmflow/{name}" for name in PACKAGES[match["stage"]])]
        return match[0] + "".join(f"{match['indent']}- {path}\n" for path in paths)

    template = ROOT / "src/prmflow/workspace/pipeline.yaml"
    stage = r"prmflow\.stages\.(?P<stage>\w+).*\n +deps:\n(?:(?P<indent> +)- .*\n)+"
    return f"# {NOTICE.format(source=template.relative_to(ROOT))}\n" + re.sub(stage, with_code, template.read_text())


def parameters_page() -> str:
    header = "| Parameter | Default | Meaning |\n|---|---|---|"
    lines = [f"<!-- {NOTICE.format(source='src/prmflow/config/params.py')} -->", PARAMETERS_INTRODUCTION, header]
    for row in _rows(Params(), ""):
        lines.append(row if row.startswith("|") else f"{row}\n\n{header}")
    return "\n".join(lines) + "\n"


def _rows(section: BaseModel, prefix: str) -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        default = getattr(section, name)
        if isinstance(default, BaseModel):
            if not prefix:
                yield f"\n## {name}\n\n{default.__doc__}"
            yield from _rows(default, f"{prefix}{name}.")
            continue
        meaning = field.description or f"Version of the {name} stage."
        choices = list(map(_code, get_args(field.annotation))) if get_origin(field.annotation) is Literal else []
        if len(choices) > 1 and not all(choice in meaning for choice in choices):
            meaning += f" One of {', '.join(choices)}."
        yield f"| `{prefix}{name}` | {_code(default)} | {meaning} |"


def _code(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    write_text(ROOT / "dvc.yaml", checkout_pipeline())
    write_text(ROOT / "prefect.yaml", DEPLOYMENT.read_text(encoding="utf-8"))
    write_text(ROOT / "docs/parameters.md", parameters_page())
    write_text(ROOT / "params.yaml", params_text(validate(load_preset("demo"))))
