"""Rebuilding a Prefect database that the installed Prefect cannot open.

Prefect migrates a database forward only, so an older release refuses that of a newer one. A migration that was
interrupted can also leave one that no release opens.
"""

import os
import sqlite3
import subprocess
import sys
from collections.abc import Mapping
from contextlib import closing
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from prmflow.core.progress import note


def rebuild_if_refused(database: Path, env: Mapping[str, str]) -> bool:
    """Gives it the installed Prefect's tables, with the same rows. Returns False if the database is not at fault."""
    if not database.exists() or _migrate(database, env):
        return False
    with TemporaryDirectory(dir=database.parent) as folder:
        if not _migrate(fresh := Path(folder) / database.name, env):
            return False
        kept = database.with_name(f"prefect-{datetime.now():%Y%m%d-%H%M%S}.db")
        try:
            _copy(database, kept)
            lost = _fill(fresh, kept)
        except sqlite3.OperationalError:  # A lock or a full disk, which is no reason to give up the rows.
            raise
        except sqlite3.DatabaseError:
            for part in database.parent.glob(f"{database.name}*"):
                part.replace(kept.with_name(part.name.replace(database.name, kept.name)))
            lost = ["its runs or its notification blocks, because it is damaged"]
        _copy(fresh, database)
    note(f"The installed Prefect could not open {database}, so it was rebuilt. The old one is {kept.name}, beside it.")
    if lost:
        note(f"warning: Prefect's new database does not have {', '.join(lost)}. `prmflow doctor` checks the blocks.")
    return True


def _migrate(database: Path, env: Mapping[str, str]) -> bool:
    # The setting has two names, and the user's environment may hold either.
    names = ("PREFECT_SERVER_DATABASE_CONNECTION_URL", "PREFECT_API_DATABASE_CONNECTION_URL")
    env = {**env, **dict.fromkeys(names, f"sqlite+aiosqlite:///{database}")}
    command = [sys.executable, "-m", "prefect", "server", "database", "upgrade", "--yes"]
    return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def _copy(source: Path, target: Path) -> None:
    """Through SQLite, which does it in one transaction, and safely while another server has the file open."""
    target.touch(0o600)  # It holds the blocks' secrets and their key.
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def _fill(fresh: Path, old: Path) -> list[str]:
    """Copies the columns that both have. Returns the tables whose rows do not fit."""
    lost = []
    with closing(sqlite3.connect(fresh)) as sql:
        sql.execute("attach ? as old", [os.fspath(old)])
        tables = sql.execute("select name from sqlite_master where type = 'table' and name != 'alembic_version'")
        for (table,) in tables.fetchall():
            shared = sql.execute(
                "select name from pragma_table_info(?, 'main') intersect select name from pragma_table_info(?, 'old')",
                [table, table],
            )
            if columns := ", ".join(f'"{name}"' for (name,) in shared):
                try:
                    with sql:
                        sql.execute(f'delete from main."{table}"')
                        sql.execute(f'insert into main."{table}" ({columns}) select {columns} from old."{table}"')
                except sqlite3.IntegrityError:
                    lost.append(f"the rows of {table}")
    return lost
