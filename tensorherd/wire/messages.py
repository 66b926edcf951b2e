"""Protobuf messages in the forms that the client and the HTTP port both show."""

import json
from collections.abc import Iterable
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct

from tensorherd.v1.inference_pb2 import Piece


def plain(message: Message) -> dict[str, Any]:
    """Every field as JSON would hold it. protobuf's own conversion turns 64-bit numbers into strings."""

    def value(given: Any) -> Any:
        if isinstance(given, Struct):  # It keeps every number as a float.
            return json.loads(json_format.MessageToJson(given))
        if isinstance(given, Message):
            return plain(given)
        if isinstance(given, str | int | float):
            return given
        return {key: value(given[key]) for key in sorted(given)} if hasattr(given, "keys") else list(map(value, given))

    return {each.name: value(getattr(message, each.name)) for each in message.DESCRIPTOR.fields}


def joined(pieces: Iterable[Piece]) -> Piece:
    whole, texts, thoughts = Piece(), [], []
    for piece in pieces:
        whole.MergeFrom(piece)
        texts.append(piece.text)
        thoughts.append(piece.reasoning)
    whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
    return whole
