"""A host's statistics for the store."""

import contextlib
import threading
import time
from collections.abc import Iterator

from tensorherd.errors import TensorherdError
from tensorherd.v1.store_pb2 import StoreStats


class Tally:
    def __init__(self) -> None:
        self._stats, self._lock = StoreStats(), threading.Lock()

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                setattr(self._stats, name, getattr(self._stats, name) + amount)

    def add_load(self, seconds: float, *, succeeded: bool) -> None:
        if succeeded:
            self.add(loads=1, load_seconds=seconds)
        else:
            self.add(failed_loads=1)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except TensorherdError:
            self.add_load(0, succeeded=False)
            raise
        self.add_load(time.monotonic() - start, succeeded=True)

    def snapshot(self) -> StoreStats:
        with self._lock:
            return StoreStats.FromString(self._stats.SerializeToString())
