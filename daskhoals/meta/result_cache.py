"""A persistent cache of measurements, from which an interrupted run resumes."""

import json
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from daskhoals.errors import InputError


class ResultCache(NamedTuple):
    """JSON values in a SQLite file. A key must include everything that its value depends on."""

    path: Path

    def get_or_compute[T](self, key: object, compute: Callable[..., T], *args: object) -> T:
        """Return the value cached under `key`, or else call ``compute(*args)`` and cache it."""
        if (value := self.get_value(key)) is None:
            self.set_value(key, value := compute(*args))
        return value

    def get_value(self, key: object) -> Any:
        """Return the value cached under `key`, or None."""
        statement = "SELECT value FROM measurements WHERE key = ?"
        row = self._execute_sql(statement, json.dumps(key, sort_keys=True))
        return json.loads(row[0]) if row else None

    def set_value(self, key: object, value: object) -> None:
        """Cache `value` under `key`."""
        statement = "REPLACE INTO measurements VALUES (?, ?)"
        self._execute_sql(statement, json.dumps(key, sort_keys=True), json.dumps(value))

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
