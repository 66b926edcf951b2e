"""Lossless codecs for the bytes of tensors. Others plug in through the entry-point group `tensorherd.codecs`."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import lz4.block
import numpy as np
import zstandard
from numpy.typing import NDArray

from tensorherd.errors import BadData
from tensorherd.plugins import find_named

Bytes = bytes | bytearray | memoryview
Plane = NDArray[np.uint8]
_SAMPLE_BYTES = 4096
_LZ4_RATIO, _ZSTD_RATIO = 255, 2**15
"""The most that a byte can stand for in each format. Both libraries allocate what is declared before they read."""


@dataclass(frozen=True)
class Codec:
    compress: Callable[[Bytes, int, int], bytes]
    """Takes the data, the width of one number in bytes, and the level."""
    decompress: Callable[[Bytes, int, int], Bytes]
    """Takes the payload, the width, and the size of the data, past which it must not allocate."""
    levels: range = range(1, 2)
    """The first is the default."""


def _lz4_compress(data: Bytes, _: int, level: int) -> bytes:
    mode = "default" if level == 1 else "high_compression"
    return bytes(lz4.block.compress(data, mode=mode, compression=level, store_size=False))


def _lz4_decompress(payload: Bytes, _: int, size: int) -> bytes:
    if size > _LZ4_RATIO * len(payload):
        raise ValueError("it is too short for its size")
    return bytes(lz4.block.decompress(payload, size))


def _gzip_decompress(payload: Bytes, _: int, size: int) -> bytes:
    stream = zlib.decompressobj(wbits=31)
    data = stream.decompress(payload, size + 1)
    if not stream.eof or stream.unused_data:
        raise ValueError("the stream does not end where it should")
    return data


def _zstd_decompress(payload: Bytes, _: int, size: int) -> bytes:
    if zstandard.frame_content_size(payload) != size:
        raise ValueError("the frame states another size")
    if size > _ZSTD_RATIO * len(payload):
        raise ValueError("it is too short for its size")
    return zstandard.ZstdDecompressor().decompress(payload, allow_extra_data=False)


def entropy_coder(level: int = 1) -> zstandard.ZstdCompressor:
    """zstd, set to find no matches: on noisy bytes with a skewed histogram it is then both smaller and faster."""
    tuned = zstandard.ZstdCompressionParameters(
        strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7, window_log=17, write_content_size=True
    )
    return zstandard.ZstdCompressor(compression_params=tuned) if level == 1 else zstandard.ZstdCompressor(level)


def _pack_planes(planes: Iterable[Plane], level: int = 1) -> bytes:
    """Each plane with its length. One that a sample shows to be noise is left as it is."""
    coder, parts = entropy_coder(level), []
    for plane in planes:
        sample = plane[len(plane) // 2 :][:_SAMPLE_BYTES]
        promising = len(plane) <= 2 * _SAMPLE_BYTES or len(coder.compress(sample.data)) < 0.95 * len(sample)
        coded: Bytes = coder.compress(plane.data) if promising else plane.data
        coded = coded if len(coded) < len(plane) else plane.data
        parts += [len(coded).to_bytes(4, "little"), coded]
    return b"".join(parts)


def _coded_planes(payload: Bytes, count: int) -> list[memoryview]:
    planes, rest = list[memoryview](), memoryview(payload)
    while len(planes) < count and len(rest) >= (end := 4 + int.from_bytes(rest[:4], "little")):
        planes.append(rest[4:end])
        rest = rest[end:]
    if len(planes) < count or len(rest):
        raise ValueError(f"it does not hold {count} planes")
    return planes


def _plane(coded: memoryview, count: int) -> Plane:
    return np.frombuffer(coded if len(coded) == count else _zstd_decompress(coded, 1, count), np.uint8, count)


def _split(numbers: NDArray[Any]) -> Iterator[Plane]:
    """The bytes of each place, the highest first."""
    for place in reversed(range(numbers.itemsize)):
        yield (numbers >> 8 * place if place else numbers).astype(np.uint8)


def _join(planes: Sequence[memoryview], count: int) -> NDArray[Any]:
    numbers = _plane(planes[0], count).astype(f"<u{len(planes)}")
    for coded in planes[1:]:
        numbers *= 256  # numpy multiplies twice as fast as it shifts left.
        numbers |= _plane(coded, count)
    return numbers


def _planes_compress(data: Bytes, width: int, level: int) -> bytes:
    """Rotate the sign out of the way, so that the exponent fills the top byte. Usually only that byte compresses."""
    numbers = np.frombuffer(data, f"<u{width}")
    rotated = numbers + numbers
    rotated |= numbers >> (8 * width - 1)
    return _pack_planes(_split(rotated), level)


def _planes_decompress(payload: Bytes, width: int, size: int) -> Bytes:
    rotated = _join(_coded_planes(payload, width), size // width)
    numbers = rotated >> 1
    rotated *= 2 ** (8 * width - 1)
    numbers |= rotated
    return memoryview(numbers.view(np.uint8).data)


def difference(data: Bytes, base: Bytes, width: int) -> bytes:
    """A bit for each number that differs, then by how much as an integer, with the sign in the lowest place."""
    steps = np.frombuffer(data, f"<i{width}") - np.frombuffer(base, f"<i{width}")
    moved = steps != 0
    steps = steps[np.flatnonzero(moved)]
    zigzag = ((steps << 1) ^ (steps >> (8 * width - 1))).view(f"<u{width}")
    return _pack_planes([np.packbits(moved), *_split(zigzag)])


def apply_difference(payload: Bytes, base: Bytes, width: int) -> Bytes:
    try:
        numbers = np.frombuffer(base, f"<u{width}").copy()
        first, *rest = _coded_planes(payload, 1 + width)
        bits = _plane(first, -(-len(numbers) // 8))
        moved = np.flatnonzero(np.unpackbits(bits, count=len(numbers)).view(bool))
        zigzag = _join(rest, len(moved))
    except (ValueError, zstandard.ZstdError) as error:
        raise BadData(f"a difference cannot be decoded: {error}") from None
    numbers[moved] += (zigzag >> 1) ^ -(zigzag & 1)
    return memoryview(numbers.view(np.uint8).data)


_BUILT_IN = {
    "none": Codec(lambda data, _, __: bytes(data), lambda payload, _, __: payload),
    "lz4": Codec(_lz4_compress, _lz4_decompress, range(1, 13)),
    "zstd": Codec(
        lambda data, _, level: zstandard.ZstdCompressor(level).compress(data), _zstd_decompress, range(1, 23)
    ),
    "gzip": Codec(lambda data, _, level: zlib.compress(data, level, wbits=31), _gzip_decompress, range(1, 10)),
    "planes": Codec(_planes_compress, _planes_decompress, range(1, 23)),
}


@functools.cache
def find_codec(name: str) -> Codec:
    return find_named("codec", name, _BUILT_IN, "tensorherd.codecs", "auto")


def compress(name: str, data: Bytes, width: int, level: int | None = None) -> tuple[str, bytes]:
    """Return the codec that was used and the payload. Data that would grow is left as it is."""
    if name != "none" and len(data):
        codec = find_codec(name)
        payload = codec.compress(data, width, codec.levels[0] if level is None else level)
        if len(payload) < len(data):
            return name, payload
    return "none", bytes(data)


def decompress(name: str, payload: Bytes, width: int, size: int) -> Bytes:
    try:
        data = find_codec(name).decompress(payload, width, size)
    except Exception as error:
        raise BadData(f"a {name[:80]!r} frame cannot be decoded: {error}") from None
    if len(data) != size:
        raise BadData(f"a {name!r} frame holds {len(data)} bytes where {size} were declared")
    return data
