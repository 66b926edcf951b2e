"""A chat's messages, with their text and inline images."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorherd.errors import InvalidRequest
from tensorherd.images import from_data_url, is_data_url
from tensorherd.specs import MAX_INPUT_BYTES
from tensorherd.v1.inference_pb2 import ChatMessage, Part


def chat_message(message: Any) -> ChatMessage:
    plain = isinstance(message, Mapping) and message.keys() == {"role", "content"} and isinstance(message["role"], str)
    if not plain or not isinstance(message["content"], str | list | tuple):
        raise InvalidRequest(
            'a message has exactly two strings, "role" and "content", or a list of parts as its content'
        )
    if isinstance(message["content"], str):
        return ChatMessage(role=message["role"], content=message["content"])
    return ChatMessage(role=message["role"], parts=map(_part, message["content"]))


def _part(part: Any) -> Part:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return Part(text=part["text"])
    if kind not in ("image", "image_url"):
        raise InvalidRequest('a part is {"type": "text", "text": ...} or {"type": "image", "image": ...}')
    image = next((part[key] for key in ("image", "image_url", "url") if key in part), None)
    return Part(image=_file(image.get("url") if isinstance(image, Mapping) else image))


def _file(image: Any) -> bytes:
    """Text is never taken for a path or fetched, since messages may come from strangers."""
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    try:
        if isinstance(image, str) and is_data_url(image):
            return from_data_url(image)
        if isinstance(image, os.PathLike):
            with Path(image).open("rb") as file:
                return file.read(MAX_INPUT_BYTES + 1)
        if hasattr(image, "getbands"):
            image.convert("RGB").save(written := io.BytesIO(), "PNG", compress_level=1)
            return written.getvalue()
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"an image cannot be read: {error}") from None
    raise InvalidRequest("an image is inline: bytes, a pathlib.Path, a PIL image or a data: URL in base64")
