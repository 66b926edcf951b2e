"""The forms of a model's name."""

import re

from tensorherd.errors import InvalidRequest
from tensorherd.fields import check_name
from tensorherd.v1.model_pb2 import PinnedModel

SHARE, HERD = "share:", "herd:"


def is_on_hub(model: object) -> bool:
    return isinstance(model, str) and not model.startswith((SHARE, HERD))


def version_name(model: PinnedModel) -> str:
    return f"{model.origin}@{model.revision}"


def describe(model: PinnedModel) -> str:
    return version_name(model) if model.origin.startswith(HERD) and model.revision else model.origin


def parse_stored(model: str) -> tuple[str, int | None]:
    """The name and the version in `herd:NAME[@VERSION]`."""
    name, at, number = model.removeprefix(HERD).partition("@")
    if at and not re.fullmatch(r"[0-9]{1,18}", number):
        raise InvalidRequest(f"{number[:80]!r} is not a version: they are numbered from 1")
    try:
        return check_name(name), int(number) if at else None
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
