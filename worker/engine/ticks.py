"""Shows another thread that a slow step is not stuck."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np

TICKS = np.zeros(1, np.int64)
"""Grows with each instruction and each layer."""
COMPILING_SECONDS = 60
_deadlines: list[float] = []


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """A compiler shows no progress, so it is trusted for a while."""
    _deadlines.append(deadline := time.monotonic() + COMPILING_SECONDS)
    try:
        yield
    finally:
        _deadlines.remove(deadline)


def ticks() -> int:
    """It differs from the last time if there has been progress since."""
    TICKS[0] += time.monotonic() < max(_deadlines, default=0)
    return int(TICKS[0])
