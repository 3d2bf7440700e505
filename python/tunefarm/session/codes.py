"""The code that candidates brought, kept on disk so that memory does not grow with it."""

import threading
from typing import TYPE_CHECKING, Any

import msgspec

from tunefarm.records.code import MODULE, SOURCE
from tunefarm.records.lines import Trial
from tunefarm.records.results import Config

if TYPE_CHECKING:
    import sqlite3


class Codes:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def add(self, trial: Trial) -> None:
        if "code" not in trial.recipe:
            return
        with self._lock:
            if self._database is None:
                import sqlite3

                # With no name, it is a temporary file that goes when the connection does.
                self._database = sqlite3.connect("", check_same_thread=False, isolation_level=None)
                self._database.execute("CREATE TABLE codes (hash TEXT PRIMARY KEY, code BLOB)")
            row = (_hash_in(trial.config), msgspec.json.encode(trial.recipe["code"]))
            self._database.execute("INSERT OR IGNORE INTO codes VALUES (?, ?)", row)

    def get(self, config: Config) -> Any:
        """As a recipe holds it, or None."""
        with self._lock:
            query = "SELECT code FROM codes WHERE hash = ?"
            row = self._database and self._database.execute(query, (_hash_in(config),)).fetchone()
        return msgspec.json.decode(row[0]) if row else None

    def close(self) -> None:
        with self._lock:
            if self._database is not None:
                self._database.close()
            self._database = None


def _hash_in(config: Config) -> str:
    return str(config.get(SOURCE) or config.get(MODULE))
