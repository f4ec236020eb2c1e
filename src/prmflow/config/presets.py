"""Presets: short YAML files of what differs from the defaults, each described by its first line."""

import json
import re
from importlib.resources import files

from pydantic import BaseModel
from ruamel.yaml import YAML

from prmflow.config.document import Document
from prmflow.config.params import Params
from prmflow.core.errors import InputError

FOLDER = files("prmflow.config") / "preset_files"
PLAIN = re.compile(r"[A-Za-z][\w ./-]*")


def list_presets() -> dict[str, str]:
    return {
        file.name.removesuffix(".yaml"): file.read_text(encoding="utf-8").splitlines()[0].lstrip("# ")
        for file in sorted(FOLDER.iterdir(), key=lambda file: file.name)
    }


def load_preset(name: str) -> Document:
    if name not in list_presets():
        raise InputError(f"There is no preset {name!r}. Choose one of: {', '.join(list_presets())}.")
    document: Document = YAML(typ="safe").load((FOLDER / f"{name}.yaml").read_text(encoding="utf-8"))
    return document


def render(params: Params) -> str:
    """A params.yaml with every parameter spelt out and explained: DVC cannot see a default that lives in Python."""
    return "\n".join(_lines(params, indent="")) + "\n"


def _lines(section: BaseModel, indent: str) -> list[str]:
    lines = []
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            heading = [] if indent else ["", f"# {value.__doc__}"]
            lines += [*heading, f"{indent}{name}:", *_lines(value, indent + "  ")]
        else:
            entry = f"{indent}{name}: {_scalar(value)}"
            lines.append(f"{entry:<30}  # {field.description}" if field.description else entry)
    return lines


def _scalar(value: object) -> str:
    if isinstance(value, str) and PLAIN.fullmatch(value) and YAML(typ="safe").load(value) == value:
        return value
    if isinstance(value, float):
        # YAML 1.1 parsers take 5e-05 for a string; all of them read 0.00005.
        return f"{value:.12f}".rstrip("0").removesuffix(".") + (".0" if value.is_integer() else "")
    return json.dumps(value)
