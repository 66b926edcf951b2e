"""Images travel inside a request. No text is ever taken for an address to fetch."""

import base64

from tensorherd.errors import InvalidRequest


def is_data_url(text: str) -> bool:
    return text.startswith("data:") and ";base64," in text[:200]


def from_data_url(text: str) -> bytes:
    if not is_data_url(text):
        raise InvalidRequest("an image_url is a data: URL in base64, since the cluster fetches nothing")
    try:
        return base64.b64decode(text.partition(",")[2])
    except ValueError as error:
        raise InvalidRequest(f"an image cannot be read: {error}") from None
