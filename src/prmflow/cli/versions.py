"""`prmflow models`."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from prmflow.config.versions import PinnedVersion
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.pipeline.workspace import Workspace, params_of
from prmflow.registry.choice import ModelChoice
from prmflow.registry.commits import commit_of
from prmflow.registry.connection import CHALLENGER, FREED_TAG, Registry, open_registry
from prmflow.registry.decisions import decisions_on, outcome
from prmflow.registry.export import CARD, export
from prmflow.registry.history import History, Move
from prmflow.registry.lineage import PARENT_TAG
from prmflow.registry.promotion import SAME_WEIGHTS, promote_by_hand, roll_back

ACTIONS = {"gate": "passed the gate", "promote": "by hand", "rollback": "rollback", "outside": "moved outside prmflow"}


@contextmanager
def current_registry(name: str | None) -> Iterator[Registry]:
    workspace = Workspace.find()
    with open_registry(workspace, name or params_of(workspace).registry.name) as registry:
        yield registry


def print_versions(as_json: bool, name: str | None = None) -> None:
    rows: list[Record] = []
    with current_registry(name) as registry:
        aliases = registry.aliases()
        for version in registry.versions():
            decisions = decisions_on(version)
            created = datetime.fromtimestamp(version.creation_timestamp / 1000, UTC)
            rows.append(
                {
                    "name": registry.name,
                    "version": int(version.version),
                    "aliases": sorted(alias for alias, number in aliases.items() if number == str(version.version)),
                    "created": created.isoformat(timespec="seconds"),
                    "promoted": decisions[-1]["promoted"] if decisions else None,
                    "reason": decisions[-1]["reason"] if decisions else None,
                    "decisions": decisions,
                    "freed": FREED_TAG in version.tags,
                    "parent": version.tags.get(PARENT_TAG),
                    "commit": commit_of(version, Workspace.find()),
                }
            )

    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print(f"No version of {registry.name} is registered. Train one with `prmflow run`.")
    for row in [] if as_json else rows:
        marks = ", ".join([*row["aliases"], "weights freed"] if row["freed"] else row["aliases"])
        print(f"{registry.name} version {row['version']}  {row['created']}  {marks}".rstrip())
        if row["parent"]:
            print(f"  Its parent is {PinnedVersion.parse(row['parent'])}.")
        if row["commit"]:
            print(f"  Its dvc.lock is in commit {row['commit'][:12]}.")
        if row["decisions"]:
            print(f"  {outcome(row['decisions'][-1])}")


def print_history(as_json: bool, name: str | None) -> None:
    with current_registry(name) as registry:
        moves = History.read(registry).moves
    if as_json:
        print(json.dumps(list(map(_as_record, moves)), indent=2))
    elif not moves:
        print(f"{registry.name} has had no champion.")
    for move in [] if as_json else moves:
        why = ": ".join(filter(None, [ACTIONS[move.action], move.reason]))
        print(f"{move.time}  {move.before or 'none'} -> {move.after or 'none'}  {why}")


def promote(version: int | None, reason: str | None, name: str | None) -> None:
    with current_registry(name) as registry:
        if not (number := str(version or registry.aliases().get(CHALLENGER, ""))):
            raise InputError(f"{registry.name} has no challenger. Give a number from `prmflow models list`.")
        gate = [each for each in decisions_on(registry.own_version(number)) if each.get("by") == "gate"]
        before = promote_by_hand(registry, number, reason or "")
    if before == number:
        print(f"{registry.name} version {number} is the champion already.")
        return
    if gate and not (gate[-1]["promoted"] or gate[-1]["awaits_approval"]):
        print(f"The gate had refused it: {gate[-1]['reason'].partition(SAME_WEIGHTS)[0].strip()}")
    print(f"{registry.name} version {number} is the champion{f', in place of version {before}' if before else ''}.")


def rollback(reason: str | None, name: str | None) -> None:
    with current_registry(name) as registry:
        dropped, restored = roll_back(registry, reason or "")
    print(f"{registry.name} version {restored} is the champion again. No run will promote version {dropped} by itself.")


def export_model(folder: Path, model: str | None) -> None:
    title = export(ModelChoice(Workspace.find(), model).or_pulled(), folder)
    print(f"Wrote {title} to {folder}. Read its card, {CARD}, and then publish it with:")
    print(f"  hf upload USER/NAME {shlex.quote(str(folder))} --private")


def _as_record(move: Move) -> Record:
    before, after = (number and int(number) for number in (move.before, move.after))
    return {"time": move.time, "action": move.action, "before": before, "after": after, "reason": move.reason}
