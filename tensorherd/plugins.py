"""Finds what a package has added through an entry point."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import TypeVar

from tensorherd.errors import InvalidRequest, suggest

T = TypeVar("T")


def find_named(kind: str, name: str, built_in: Mapping[str, T], group: str, *also: str) -> T:
    """`also` are other words that the option takes."""
    if name in built_in:
        return built_in[name]
    plugged = entry_points(group=group)
    if name not in plugged.names:
        raise InvalidRequest(f"no {kind} is named {name[:80]!r}; {suggest(name, [*also, *built_in, *plugged.names])}")
    found: T = plugged[name].load()
    return found
