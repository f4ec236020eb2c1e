"""`prmflow models list`."""

import json
from datetime import UTC, datetime

from prmflow.files import Record
from prmflow.registry.connection import open_registry
from prmflow.registry.promotion import DECISION_TAG
from prmflow.workspace.layout import Workspace, params_of


def print_versions(as_json: bool) -> None:
    workspace = Workspace.find()
    name = params_of(workspace).registry.name
    rows: list[Record] = []
    with open_registry(workspace, name) as registry:
        aliases = registry.aliases()
        for version in registry.versions():
            decision = json.loads(version.tags.get(DECISION_TAG, "{}"))
            created = datetime.fromtimestamp(version.creation_timestamp / 1000, UTC)
            rows.append(
                {
                    "name": name,
                    "version": int(version.version),
                    "aliases": sorted(alias for alias, number in aliases.items() if number == str(version.version)),
                    "created": created.isoformat(timespec="seconds"),
                    "promoted": decision.get("promoted"),
                    "reason": decision.get("reason"),
                }
            )

    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print(f"No version of {name} is registered. Train one with `prmflow run`.")
    else:
        for row in rows:
            print(f"{name} version {row['version']}  {row['created']}  {', '.join(row['aliases'])}".rstrip())
            if row["reason"]:
                print(f"  {'Promoted' if row['promoted'] else 'Not promoted'}: {row['reason']}")
