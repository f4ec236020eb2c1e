"""params.yaml and the presets as documents: read with DVC's own parser, and edited with their comments kept."""

import difflib
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import RoundTripRepresenter

from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.files import check_format, write_text
from prmflow.core.progress import note

Document = dict[str, Any]

RETIRED: dict[str, object] = {
    "prepare.builtin_with_labels": False,
    "annotate.omegaprm.alpha": 0.5,
    "annotate.omegaprm.beta": 0.9,
    "annotate.omegaprm.length_scale": 500,
    "annotate.omegaprm.c_puct": 0.125,
    "annotate.adaptive.max_rollouts": 48,
    "annotate.mcts.exploration": 1.0,
    "annotate.mutation.seconds": 1.0,
    "train.freeze_embeddings": True,
    "search.exploration": 0.5,
}
"""Constants that earlier files have as parameters. They stay in those files, since DVC would take their removal for a
change."""

FOLDER = files("prmflow.config") / "preset_files"
PLAIN = re.compile(r"[A-Za-z][\w ./-]*")


def read_document(path: Path) -> Document:
    yaml = YAML()
    yaml.preserve_quotes = True
    try:
        document = yaml.load(path.read_bytes())
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML. Fix it where this points:\n{error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} holds no parameters. Make a workspace with `prmflow init DIR` and copy its file.")
    check_format(path, document.get("format", 1), 1)
    return document


def write_document(path: Path, document: Document) -> None:
    yaml, text = YAML(), io.StringIO()
    yaml.Representer = _Representer
    yaml.width = 4096
    yaml.dump(document, text)
    write_text(path, text.getvalue())


def make_readable_for_dvc(path: Path) -> None:
    """Rewrites the file if ruamel's C parser, which DVC uses if installed, refuses it, as with `[http://host]`."""
    try:
        YAML(typ="safe").load(path.read_bytes())
    except YAMLError:
        write_document(path, read_document(path))


class _Representer(RoundTripRepresenter):
    """A subclass, because representers added to ruamel's own class would change how DVC and Prefect write."""

    def null(self, _: None) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:null", "null")

    def text(self, text: str) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if {":", "?"} & set(text) else None)


_Representer.add_representer(type(None), _Representer.null)
_Representer.add_representer(str, _Representer.text)


def validate(document: Document, workspace: Path | None = None, assignments: Iterable[str] = ()) -> Params:
    """Applies `assignments` to `document`, and checks each value. `refuse_conflicts` checks them together."""
    for assignment in assignments:
        assign(document, assignment)
    try:
        return Params.model_validate(_without_retired(document)).in_workspace(workspace)
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None


def assign(document: Document, assignment: str) -> None:
    """Applies `section.key=value`. The value is YAML."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as train.epochs=3, and got {assignment!r}.")
    key = key.strip()
    if key not in parameter_names():
        raise InputError(_unknown(key))
    try:
        value = YAML().load(text)
    except YAMLError:
        raise InputError(f"The value of {key} is not valid YAML: {text!r}. Put it in quotes.") from None
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(document.get(section), dict):
            document[section] = {}
        document = document[section]
    document[name] = value


def _without_retired(section: Document, prefix: str = "") -> Document:
    kept = {}
    for name, value in section.items():
        if (key := f"{prefix}{name}") not in RETIRED:
            kept[name] = _without_retired(value, f"{key}.") if isinstance(value, dict) else value
        elif value != RETIRED[key]:
            _warn_of_retired(key)
    return kept


@cache
def _warn_of_retired(key: str) -> None:
    note(f"warning: {_unknown(key)} Take it out of params.yaml.")


def parameter_names(section: type[BaseModel] = Params) -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from (f"{name}.{inner}" for inner in parameter_names(type(field.default)))
        else:
            yield name


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"params.yaml: {_unknown(key)}"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}."
    return f"{key} cannot be {error['input']!r}: {error['msg'][0].lower()}{error['msg'][1:]}."


def _unknown(key: str) -> str:
    if key in RETIRED:
        return f"{key} is no longer a parameter, and is always {json.dumps(RETIRED[key])}."
    names = list(parameter_names())
    close = (
        [name for name in names if name.startswith(f"{key}.") or name.endswith(f".{key}")]
        or difflib.get_close_matches(key, [*names, *Params.model_fields], n=1)
    )[:3]
    hint = f"Did you mean {' or '.join(close)}?" if close else "docs/parameters.md lists them all."
    return f"{key} is not a parameter. {hint}"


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


def render(params: Params, unused: Collection[str] = ()) -> str:
    """A params.yaml with each parameter explained. The `unused` ones are left out while at their defaults."""
    opening = "# The parameters of the chosen methods. You can add any other that prmflow's docs/parameters.md lists."
    return "\n".join([opening, *_lines(params, "", unused)]) + "\n"


def _lines(section: BaseModel, prefix: str, unused: Collection[str]) -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        is_left_out = prefix + name in unused and value == field.default
        if isinstance(value, BaseModel) and not prefix:
            # DVC wants each section that a stage names to be there.
            yield from ("", f"# {value.__doc__}", f"{name}: {{}}" if is_left_out else f"{name}:")
        elif isinstance(value, BaseModel) and not is_left_out:
            yield f"{indent}{name}:"
        if is_left_out:
            continue
        if isinstance(value, BaseModel):
            yield from _lines(value, f"{prefix}{name}.", unused)
        else:
            entry = f"{indent}{name}: {_scalar(value)}"
            yield f"{entry:<30}  # {field.description}" if field.description else entry


def _scalar(value: object) -> str:
    if isinstance(value, str) and PLAIN.fullmatch(value) and YAML(typ="safe").load(value) == value:
        return value
    if isinstance(value, float):
        # YAML 1.1 parsers take 5e-05 for a string; all of them read 0.00005.
        return f"{value:.12f}".rstrip("0").removesuffix(".") + (".0" if value.is_integer() else "")
    return json.dumps(value)
