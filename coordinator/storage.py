"""The coordinator's durable state: a small transactional key-value store."""

import asyncio
import sqlite3
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from tensorherd.errors import ConfigError, HangingUp, Unavailable
from tensorherd.units import Address

MOST_CHANGES = 120
"""In one write. etcd takes 128 operations in a transaction."""


class Deposed(HangingUp):
    """Another coordinator may lead now."""


class Storage(Protocol):
    async def campaign(self, addresses: Sequence[Address]) -> None:
        """Return once this coordinator leads. Only then may it write."""

    async def hold(self) -> None:
        """Keep the lead, and raise `Deposed` when that is no longer sure."""

    async def coordinators(self) -> list[Address]:
        """Where every coordinator of this state listens when it leads. Empty if there can be only one."""

    async def read(self) -> dict[str, bytes]: ...

    async def write(self, changes: Mapping[str, bytes | None]) -> None:
        """Make all the changes or none, durably, and in the order of the calls. None deletes."""

    async def close(self) -> None: ...


class SqliteStorage:
    """The lock on its directory makes its coordinator the only one."""

    def __init__(self, path: Path) -> None:
        self._thread = ThreadPoolExecutor(1, "storage")
        try:
            path.touch(mode=0o600)  # It holds the CA's key. SQLite gives its side files the same mode.
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._database.execute("PRAGMA journal_mode = WAL")
            self._database.execute("PRAGMA synchronous = FULL")
            self._database.execute("CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot open {path}: {error}") from None

    async def campaign(self, addresses: Sequence[Address]) -> None:
        pass

    async def hold(self) -> None:
        await asyncio.Event().wait()

    async def coordinators(self) -> list[Address]:
        return []

    async def read(self) -> dict[str, bytes]:
        rows = self._thread.submit(lambda: dict(self._database.execute("SELECT key, value FROM records")))
        return await asyncio.wrap_future(rows)

    async def write(self, changes: Mapping[str, bytes | None]) -> None:
        try:
            await asyncio.wrap_future(self._thread.submit(self._commit, changes))
        except sqlite3.Error as error:
            raise Unavailable(f"the coordinator cannot save its state: {error}") from None

    async def close(self) -> None:
        self._thread.shutdown()
        self._database.close()

    def _commit(self, values: Mapping[str, bytes | None]) -> None:
        with self._database:
            for key, value in values.items():
                if value is None:
                    self._database.execute("DELETE FROM records WHERE key = ?", (key,))
                else:
                    self._database.execute("REPLACE INTO records VALUES (?, ?)", (key, value))
