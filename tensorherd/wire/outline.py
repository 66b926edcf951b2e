"""Looks into an encoded protobuf message before it is parsed, when two bytes of it can cost a hundred of memory."""

from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from tensorherd.errors import InvalidRequest

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_FIELD_BYTES = 32
"""About what a field takes once it is parsed."""
M = TypeVar("M", bound=Message)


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


def parse_large(kind: type[M], data: bytes, most: int) -> M:
    """Of a message whose bulk is bytes and text. The rest of it must fit in `most` bytes."""
    waiting: list[tuple[Any, memoryview]] = [(kind.DESCRIPTOR, memoryview(data))]
    while waiting:
        descriptor, part = waiting.pop()
        for number, content in fields(part):
            field = descriptor.fields_by_number.get(number)
            if field and field.message_type:
                waiting.append((field.message_type, content))
            packed = field and field.cpp_type not in (field.CPPTYPE_MESSAGE, field.CPPTYPE_STRING)
            if (most := most - _FIELD_BYTES - len(content) * bool(packed)) < 0:
                raise InvalidRequest("beside its text, tensors and images, the request has too many parts and numbers")
    return kind.FromString(data)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise DecodeError
