"""A group's keys as a store of torch.distributed."""

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from typing import Any

from torch import distributed

from tensorherd.client.training.keys import Keys, as_bytes
from tensorherd.errors import Unavailable

_alive: list["Store"] = []
"""torch holds only the C++ half of a store that is written in Python."""


class Store(distributed.Store):  # type: ignore[misc, name-defined]
    def __init__(self, keys: Keys) -> None:
        super().__init__()
        self._keys = keys
        self.set_timeout(datetime.timedelta(seconds=keys.timeout))
        _alive.append(self)

    def set(self, key: str, value: Any) -> None:
        self._keys.set(key, value)

    def get(self, key: str) -> bytes:
        with _as_torch_raises():
            return self._keys.get(key, self.timeout.total_seconds())

    def add(self, key: str, amount: int) -> int:
        return self._keys.add(key, amount)

    def compare_set(self, key: str, expected: Any, desired: Any) -> bytes:
        """Return what it holds after that, or `expected` if it is absent. Empty stands for absent."""
        absent = key not in self._keys
        if self._keys.compare_and_set(key, None if absent and not expected else expected, desired):
            return bytes(as_bytes(desired))
        return self._keys.get(key) if key in self._keys else bytes(as_bytes(expected))

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        with _as_torch_raises():
            self._keys.wait(keys, (timeout or self.timeout).total_seconds())

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._keys for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._keys.delete(key)

    def num_keys(self) -> int:
        return len(self._keys)

    deleteKey, getNumKeys = delete_key, num_keys


@contextlib.contextmanager
def _as_torch_raises() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise distributed.DistStoreError(str(error)) from None
