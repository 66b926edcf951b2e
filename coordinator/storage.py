"""The coordinator's durable state: a small transactional key-value store."""

import asyncio
import sqlite3
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from tensorherd.errors import ConfigError, Unavailable

M = TypeVar("M", bound=Message)


class Storage(Protocol):
    async def read(self, prefix: str, kind: type[M]) -> list[M]:
        """Every record whose key starts with `prefix`."""

    async def write(self, changes: Mapping[str, Message | None]) -> None:
        """Make all the changes or none, durably, and in the order of the calls. None deletes."""


class SqliteStorage:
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

    async def read(self, prefix: str, kind: type[M]) -> list[M]:
        query = "SELECT value FROM records WHERE key >= ?1 AND key < ?1 || char(0x10FFFF) ORDER BY key"
        rows = self._thread.submit(lambda: self._database.execute(query, (prefix,)).fetchall())
        return [kind.FromString(value) for (value,) in await asyncio.wrap_future(rows)]

    async def write(self, changes: Mapping[str, Message | None]) -> None:
        values = {key: None if record is None else record.SerializeToString() for key, record in changes.items()}
        try:
            await asyncio.wrap_future(self._thread.submit(self._commit, values))
        except sqlite3.Error as error:
            raise Unavailable(f"the coordinator cannot save its state: {error}") from None

    def close(self) -> None:
        self._thread.shutdown()
        self._database.close()

    def _commit(self, values: Mapping[str, bytes | None]) -> None:
        with self._database:
            for key, value in values.items():
                if value is None:
                    self._database.execute("DELETE FROM records WHERE key = ?", (key,))
                else:
                    self._database.execute("REPLACE INTO records VALUES (?, ?)", (key, value))
