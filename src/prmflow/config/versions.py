"""The names of registered versions: as a user writes one, and as `train.parent` pins one."""

import re
from typing import NamedTuple, Self

from prmflow.core.errors import InputError

REGISTERED = re.compile(r"models:/(?P<name>[\w.-]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")
HASH_DIGITS = 12
PIN = rf"([\w.-]+)/(\d+)@([0-9a-f]{{{HASH_DIGITS}}})"
PARENTS = ".prmflow/parents"
"""Where a workspace keeps its copies of the versions that it trains from."""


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
