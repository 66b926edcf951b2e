"""Walks the arguments of an operation. torch's pytree does too, but is most of the time that a recording takes."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def leaves(kind: type[T], value: Any) -> list[T]:
    """Every `kind` inside tuples, lists and dicts."""
    if isinstance(value, kind):
        return [value]
    if isinstance(value, tuple | list):
        return [leaf for each in value for leaf in leaves(kind, each)]
    return leaves(kind, list(value.values())) if isinstance(value, dict) else []


def mapped(kind: type[T], function: Callable[[T], Any], value: Any) -> Any:
    """A copy of `value` with `function` applied to each of those."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([mapped(kind, function, each) for each in value])
    if isinstance(value, dict):
        return {key: mapped(kind, function, each) for key, each in value.items()}
    if leaves(kind, value):  # A named tuple.
        return type(value)(*(mapped(kind, function, each) for each in value))
    return value
