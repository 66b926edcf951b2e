"""Lossless codecs for the bytes of tensors. Others plug in through the entry-point group `tensorherd.codecs`."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points

import lz4.block
import numpy as np
import zstandard

from tensorherd.errors import BadData, InvalidRequest, suggest

Bytes = bytes | bytearray | memoryview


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


def _gzip_decompress(payload: Bytes, _: int, size: int) -> bytes:
    stream = zlib.decompressobj(wbits=31)
    data = stream.decompress(payload, size + 1)
    if not stream.eof:
        raise ValueError("the stream does not end where it should")
    return data


def _zstd_decompress(payload: Bytes, _: int, size: int) -> bytes:
    if zstandard.frame_content_size(payload) != size:
        raise ValueError("the frame states another size")
    return zstandard.ZstdDecompressor().decompress(payload, allow_extra_data=False)


def entropy_coder(level: int = 1) -> zstandard.ZstdCompressor:
    """zstd, set to find no matches: on noisy bytes with a skewed histogram it is then both smaller and faster."""
    tuned = zstandard.ZstdCompressionParameters(
        strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7, window_log=17, write_content_size=True
    )
    return zstandard.ZstdCompressor(compression_params=tuned) if level == 1 else zstandard.ZstdCompressor(level)


def _planes_compress(data: Bytes, width: int, level: int) -> bytes:
    """Rotate the sign out of the way, so that the exponent fills the top byte. Only that byte is worth compressing."""
    numbers = np.frombuffer(data, f"<u{width}")
    top = (numbers >> (8 * width - 9) if width > 1 else numbers).astype(np.uint8)
    rotated = numbers + numbers
    rotated |= numbers >> (8 * width - 1)
    rest = [(rotated >> 8 * plane if plane else rotated).astype(np.uint8).data for plane in range(width - 1)]
    return b"".join([*rest, entropy_coder(level).compress(top.data)])


def _planes_decompress(payload: Bytes, width: int, size: int) -> Bytes:
    count, view = size // width, memoryview(payload)
    top = _zstd_decompress(view[size - count :], 1, count)
    if width == 1:
        return top
    rotated = np.frombuffer(top, np.uint8).astype(f"<u{width}")
    for plane in reversed(range(width - 1)):
        rotated <<= 8
        rotated |= np.frombuffer(view, np.uint8, count, plane * count)
    numbers = rotated >> 1
    rotated <<= 8 * width - 1
    numbers |= rotated
    return memoryview(numbers.view(np.uint8).data)


_BUILT_IN = {
    "none": Codec(lambda data, _, __: bytes(data), lambda payload, _, __: payload),
    "lz4": Codec(_lz4_compress, lambda payload, _, size: lz4.block.decompress(payload, size), range(1, 13)),
    "zstd": Codec(
        lambda data, _, level: zstandard.ZstdCompressor(level).compress(data), _zstd_decompress, range(1, 23)
    ),
    "gzip": Codec(lambda data, _, level: zlib.compress(data, level, wbits=31), _gzip_decompress, range(1, 10)),
    "planes": Codec(_planes_compress, _planes_decompress, range(1, 23)),
}


@functools.cache
def find_codec(name: str) -> Codec:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    plugged = entry_points(group="tensorherd.codecs")
    if name not in plugged.names:
        raise InvalidRequest(f"no codec is named {name[:80]!r}; {suggest(name, ['auto', *_BUILT_IN, *plugged.names])}")
    codec: Codec = plugged[name].load()
    return codec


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
