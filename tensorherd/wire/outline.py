"""Looks into an encoded protobuf message before it is parsed, when two bytes of it can cost a hundred of memory."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def fields(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number of each of its own fields, and the content of a string or a message. Other fields have none."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if (kind := tag & 7) in _FIXED_BYTES:
            start = at = at + _FIXED_BYTES[kind]
        elif kind in (_VARINT, _DELIMITED):
            value, start = _varint(data, at)
            at = start + value * (kind == _DELIMITED)
        else:
            raise DecodeError
        if at > len(data):
            raise DecodeError
        yield tag >> 3, data[start:at]


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise DecodeError
