"""What the installed prmflow offers: its commands, parameters and Python names. As a script, it prints them as JSON."""

import dataclasses
import inspect
import json

from typer.main import get_command

import prmflow
from prmflow.cli.app import app
from prmflow.config.params import Params


def commands(command=None, path="prmflow"):
    """Each flag, and each argument by its position, as in `prmflow data show 0` and `prmflow data show --json`."""
    command, found = command or get_command(app), {path: {}}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        for name in [arguments.index(parameter)] if parameter in arguments else parameter.opts:
            found[f"{path} {name}"] = {
                "required": parameter.required,
                "default": parameter.default,
                "takes_value": not getattr(parameter, "is_flag", False),
                "repeats": parameter.multiple,
            }
    for name, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{path} {name}")
    return found


def defaults():
    """What a key means when params.yaml lacks it. The numbers under `algorithms` are meant to rise."""
    return flattened(Params().model_dump(mode="json", exclude={"algorithms"}))


def choices(schema=None, definitions=None, key=""):
    """The values of each parameter that takes one from a list."""
    if schema is None:
        schema = Params.model_json_schema()
        definitions = schema["$defs"]
    if "$ref" in schema:
        return choices(definitions[schema["$ref"].rpartition("/")[2]], definitions, key)
    found = {key: schema["enum"]} if "enum" in schema else {}
    for variant in schema.get("anyOf", []):
        found |= choices(variant, definitions, key)
    for name, field in schema.get("properties", {}).items():
        found |= choices(field, definitions, f"{key}.{name}".lstrip("."))
    return found


def flattened(section, prefix=""):
    found = {}
    for name, value in section.items():
        found |= flattened(value, f"{prefix}{name}.") if value and isinstance(value, dict) else {prefix + name: value}
    return found


def python_names():
    """The arguments of what a program calls or builds, in their order, and the fields of what it gets back."""
    model = prmflow.RewardModel
    called = {"Label": prmflow.Label} | {f"RewardModel.{name}": getattr(model, name) for name in SCORING_METHODS}
    return {
        "all": prmflow.__all__,
        "arguments": {name: list(inspect.signature(each).parameters) for name, each in called.items()},
        "fields": {"Scored": [field.name for field in dataclasses.fields(prmflow.Scored)]},
    }


SCORING_METHODS = ("load", "score", "score_many")

if __name__ == "__main__":
    print(json.dumps({"commands": commands(), "defaults": defaults(), "choices": choices(), "python": python_names()}))
