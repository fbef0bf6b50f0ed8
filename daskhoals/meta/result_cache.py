"""A persistent cache of measurements, from which an interrupted run resumes."""

import json
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from daskhoals.errors import InputError


class ResultCache(NamedTuple):
    """JSON values in a SQLite file. A key must include everything that its value depends on."""

    path: Path

    def get_or_compute[T](self, key: object, compute: Callable[..., T], *args: object) -> T:
        """Return the value cached under `key`, or else call ``compute(*args)`` and cache it."""
        key_json = json.dumps(key, sort_keys=True)
        if row := self._execute_sql("SELECT value FROM measurements WHERE key = ?", key_json):
            return json.loads(row[0])
        value = compute(*args)
        self._execute_sql("REPLACE INTO measurements VALUES (?, ?)", key_json, json.dumps(value))
        return value

    def _execute_sql(self, statement: str, *parameters: str) -> tuple[str] | None:
        """Run `statement` in a transaction, and return its first row, if any."""
        try:
            with closing(sqlite3.connect(self.path)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS measurements (key PRIMARY KEY, value)")
                return database.execute(statement, parameters).fetchone()
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"Cannot cache results in {self.path}: {error}. Choose another output directory."
            ) from None
