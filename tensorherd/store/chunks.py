"""A chunk as it is stored and sent: a header, then its compressed bytes or their difference from another chunk's."""

import struct

import numpy as np
from blake3 import blake3
from xxhash import xxh3_64

from tensorherd.errors import BadData
from tensorherd.weights.source import PART_BYTES
from tensorherd.wire.codecs import Bytes, apply_difference, compress, decompress, difference
from tensorherd.wire.dtypes import DTYPES

CHUNK_BYTES = PART_BYTES
KEY_BYTES = 32
_MAGIC, _CHECKSUM_BYTES = b"thc1", 8
_CHECKED_FROM = len(_MAGIC) + _CHECKSUM_BYTES
_FIELDS = struct.Struct(f"<{KEY_BYTES}sBBI")
"""The hash of the raw bytes, the coding, the width of a number, and the raw size."""
_CODINGS = ("none", "planes", "zstd", "difference")

# glibc keeps freed blocks up to the largest that it has seen freed. Without this, it would hand each chunk's buffers
# back to the system, and faulting them in again would cost more than decoding the chunk.
np.empty(8 * CHUNK_BYTES, np.uint8)


def digest(raw: Bytes) -> bytes:
    return blake3(raw).digest()


class Chunk:
    """The header has a checksum of what follows it, so a holder can find damage without decompressing."""

    def __init__(self, packed: bytes) -> None:
        if len(packed) < _CHECKED_FROM + _FIELDS.size or not packed.startswith(_MAGIC):
            raise BadData("a chunk has no header of a known format")
        self.packed = packed
        self.digest, coding, self._width, self.size = _FIELDS.unpack_from(packed, _CHECKED_FROM)
        sized = self._width in (1, 2, 4, 8) and self.size <= CHUNK_BYTES and not self.size % self._width
        if coding >= len(_CODINGS) or not sized:
            raise BadData("a chunk's header is damaged")
        self._coding = _CODINGS[coding]

    @classmethod
    def of(cls, raw: Bytes, dtype: str, known_digest: bytes | None = None) -> "Chunk":
        kind = DTYPES[dtype]
        coding, payload = compress("planes" if kind.floating or kind.width > 1 else "zstd", raw, kind.width)
        return cls._make(known_digest or digest(raw), coding, kind.width, len(raw), payload)

    @classmethod
    def _make(cls, raw_digest: bytes, coding: str, width: int, size: int, payload: bytes) -> "Chunk":
        fields = _FIELDS.pack(raw_digest, _CODINGS.index(coding), width, size)
        checksum = xxh3_64(fields)
        checksum.update(payload)
        return cls(b"".join((_MAGIC, checksum.digest(), fields, payload)))

    @property
    def is_intact(self) -> bool:
        checksum = xxh3_64(memoryview(self.packed)[_CHECKED_FROM:]).digest()
        return checksum == self.packed[len(_MAGIC) : _CHECKED_FROM]

    @property
    def is_difference(self) -> bool:
        return self._coding == "difference"

    def raw(self, base: "Chunk | None" = None) -> Bytes:
        """The bytes, checked against their hash."""
        data = self._decode(base)
        if digest(data) != self.digest:
            raise BadData("a chunk does not match its hash")
        return data

    def against(self, base: "Chunk", raw: Bytes | None = None) -> "Chunk":
        """The smaller of this and its difference from `base`."""
        if base.size != self.size:
            return self
        payload = difference(self._decode(None) if raw is None else raw, base._decode(None), self._width)
        changed = self._make(self.digest, "difference", self._width, self.size, payload)
        return min(self, changed, key=lambda chunk: len(chunk.packed))

    def whole(self, raw: Bytes) -> "Chunk":
        """What is stored of a chunk that may have come as a difference."""
        if not self.is_difference:
            return self
        coding, payload = compress("planes", raw, self._width)
        return self._make(self.digest, coding, self._width, self.size, payload)

    def _decode(self, base: "Chunk | None") -> Bytes:
        payload = memoryview(self.packed)[_CHECKED_FROM + _FIELDS.size :]
        if not self.is_difference:
            return decompress(self._coding, payload, self._width, self.size)
        if base is None or base.size != self.size:
            raise BadData("a chunk came as a difference from one that is not here")
        return apply_difference(payload, base._decode(None), self._width)
