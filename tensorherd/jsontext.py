"""Reads JSON that came from outside. A value takes some thirty times its text in memory, so they are counted first."""

import json
from collections.abc import Iterator
from typing import Any

from tensorherd.errors import BadData, TensorherdError

MAX_DEPTH = 200
MAX_VALUES = 2**21
MAX_TOOLS = 512
"""In a request, by HTTP or gRPC. Each is a JSON text."""


def count_values(data: bytes | bytearray) -> int:
    """At least as many as it holds, since the commas and brackets inside strings count too."""
    return sum(map(data.count, b",[{"))


def check_values(data: bytes, what: str, error: type[TensorherdError] = BadData, most: int = MAX_VALUES) -> None:
    if count_values(data) > most:
        raise error(f"{what} has more than {most} commas and brackets")


def parse_value(data: bytes, what: str, error: type[TensorherdError] = BadData) -> Any:
    check_values(data, what, error)
    too_deep = error(f"{what} is nested more than {MAX_DEPTH} deep")
    try:
        value = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as invalid:
        raise error(f"{what} is not valid JSON: {invalid}") from None
    if any(depth > MAX_DEPTH for depth, _ in containers(value)):
        raise too_deep
    return value


def parse_object(data: bytes, what: str, error: type[TensorherdError] = BadData) -> dict[str, Any]:
    if not isinstance(value := parse_value(data, what, error), dict):
        raise error(f"{what} is not a JSON object")
    return value


def containers(value: Any) -> Iterator[tuple[int, Any]]:
    """Each object and list, with its depth from 1, and without recursion."""
    level, depth = [value] * isinstance(value, dict | list), 1
    while level:
        yield from ((depth, each) for each in level)
        members = (member for each in level for member in (each.values() if isinstance(each, dict) else each))
        level, depth = [each for each in members if isinstance(each, (dict, list))], depth + 1
