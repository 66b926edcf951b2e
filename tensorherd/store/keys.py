"""The keys of chunks. A published chunk's is the hash of its raw bytes."""

from collections.abc import Iterable

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

PREFIX_BYTES = 8


def place_key(manifest_id: bytes, number: int) -> bytes:
    """An origin's chunk is named by its place, since its hash is not known until it is first fetched."""
    return manifest_id[:16] + number.to_bytes(16)


def derived_key(manifest_id: bytes, name: str) -> bytes:
    """Of something that a host has made from a version, and caches for as long as that version exists."""
    digest = blake3(manifest_id + name.encode()).digest()
    return manifest_id[:PREFIX_BYTES] + digest[:8] + digest[8:12].rjust(16, b"\0")


def is_place(key: bytes) -> bool:
    return not any(key[16:28])


class Prefixes:
    """A set that keeps only the start of each key. A false match can spare a chunk, and never lose one."""

    def __init__(self, values: NDArray[np.uint64]) -> None:
        self._sorted = np.sort(values)

    @classmethod
    def of(cls, keys: Iterable[bytes]) -> "Prefixes":
        return cls(np.frombuffer(b"".join(key[:PREFIX_BYTES] for key in keys), "<u8"))

    @classmethod
    def union(cls, sets: Iterable["Prefixes"]) -> "Prefixes":
        return cls(np.concatenate([np.empty(0, np.uint64), *(each._sorted for each in sets)]))

    def __contains__(self, key: object) -> bool:
        assert isinstance(key, bytes)
        value = np.uint64(int.from_bytes(key[:PREFIX_BYTES], "little"))
        at = self._sorted.searchsorted(value)
        return bool(at < len(self._sorted) and self._sorted[at] == value)
