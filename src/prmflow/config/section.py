"""What the sections of params.yaml have in common, and the names of registered versions, which several hold."""

import os
import re
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from prmflow.core.errors import InputError

Share = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]
Name = Annotated[str, Field(min_length=1)]

IMPORT_PATH = re.compile(r"[\w.]+:\w+")

REGISTERED = re.compile(r"models:/(?P<name>[\w.-]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")
HASH_DIGITS = 12
PIN = rf"([\w.-]+)/(\d+)@([0-9a-f]{{{HASH_DIGITS}}})"
PARENTS = ".prmflow/parents"
"""Where a workspace keeps its copies of the versions that it trains from."""


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
    _workspace: Path | None = None

    @property
    def workspace(self) -> Path | None:
        """The folder of the params.yaml that this was read from. None for the defaults, outside a workspace."""
        return self._workspace

    def in_workspace(self, folder: Path | None) -> Self:
        """A copy whose relative paths, and those of the sections within it, start at `folder`."""
        located = self.model_copy(deep=True)
        sections: list[Section] = [located]
        for section in sections:
            section._workspace = folder
            sections += [value for _, value in section if isinstance(value, Section)]
        return located

    def __eq__(self, other: object) -> bool:
        """Compares values only. pydantic would also compare workspaces, even to find what differs from a default."""
        return type(other) is type(self) and vars(other) == vars(self)

    def path(self, name: str) -> Path:
        return path_from(self._workspace, name)


def path_from(workspace: Path | None, name: str) -> Path:
    """Resolves `name` against the workspace. The result stays relative, so no output holds the workspace's path."""
    return Path(os.path.relpath(workspace or os.curdir), name)


def or_import_path(*choices: str) -> AfterValidator:
    """A validator that accepts one of the built-in `choices`, or an import path such as `module:name`."""

    def check(value: str) -> str:
        if value not in choices and not IMPORT_PATH.fullmatch(value):
            raise ValueError(f"{value!r} is none of {', '.join(choices)}, and no import path such as my_module:name")
        return value

    return AfterValidator(check)


class Registered(NamedTuple):
    name: str
    alias: str
    version: str
    """Exactly one of `alias` and `version` is empty."""

    @classmethod
    def parse(cls, uri: str) -> Self:
        if not (parts := REGISTERED.fullmatch(uri)):
            raise InputError(f"{uri} names no version. Write models:/NAME@ALIAS or models:/NAME/VERSION.")
        return cls(**parts.groupdict(""))


class PinnedVersion(NamedTuple):
    name: str
    version: str
    weights: str
    """The start of the weights' hash, since another registry has other weights under the same number."""

    @classmethod
    def parse(cls, pin: str) -> Self:
        if not (parts := re.fullmatch(PIN, pin)):
            raise InputError(f"{pin} is no pinned version. Set train.parent to null, and `prmflow run` pins one.")
        return cls(*parts.groups())

    @property
    def text(self) -> str:
        return f"{self.name}/{self.version}@{self.weights}"

    @property
    def folder(self) -> str:
        return f"{PARENTS}/{self.name}-{self.version}-{self.weights}"

    def __str__(self) -> str:
        return f"{self.name} version {self.version}"
