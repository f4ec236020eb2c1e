"""The recorded releases, and what it means for today's answer to agree with theirs."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from compatibility.archive import unpack
from support import TESTS

TOLERANCE = 1e-4
"""Processors round differently. The recorded scores differ from each other by far more."""


@dataclass(frozen=True)
class Release:
    folder: Path

    def read(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def workspace(self, root, policy):
        return unpack(self.folder / "workspace.tar.xz", root, policy.url)

    def scores(self, model=None):
        """Of the workspace's inputs/solutions.jsonl, in the fields that every interface gives."""
        rows = self.read("answers")["commands"]["score inputs/solutions.jsonl" + (f" --model {model}" if model else "")]
        return [{name: row[name] for name in ("scores", "score", "first_error", "ratings")} for row in rows]


RELEASES = [Release(folder) for folder in sorted(TESTS.glob("fixtures/release-*"))]


def json_values(text):
    """Of one JSON document, or of JSON Lines."""
    try:
        return [json.loads(text)]
    except json.JSONDecodeError:
        return [json.loads(line) for line in text.splitlines()]


def differences(today, released, where=""):
    """Today's objects may have more fields. All else must be as it was released."""
    if isinstance(released, dict) and isinstance(today, dict):
        found = [f"{where}/{key} is missing" for key in released if key not in today]
        for key in released:
            if key in today:
                found += differences(today[key], released[key], f"{where}/{key}")
        return found
    if isinstance(released, list) and isinstance(today, list) and len(today) == len(released):
        return differences(dict(enumerate(today)), dict(enumerate(released)), where)
    expected = pytest.approx(released, abs=TOLERANCE) if isinstance(released, float) else released
    return [] if today == expected else [f"{where} was {released!r}, and is {today!r}"]
