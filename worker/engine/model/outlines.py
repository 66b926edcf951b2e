"""What a layer returns, as JSON with a name in the place of each tensor."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.utils.generic import ModelOutput

from tensorherd.wire.tensors import dtype_name

Outline = Any
Arguments = Mapping[str, Any]
"""Of the call, by name or position."""


def outline(value: Any, path: str, arguments: Arguments, found: dict[str, torch.Tensor | None]) -> Outline:
    """`found` gets each leaf by its path. An object such as a cache is kept only if it was an argument."""
    if isinstance(value, Mapping):
        items = [[key, outline(each, f"{path}/{key}", arguments, found)] for key, each in value.items()]
        return [type(value).__name__ if isinstance(value, ModelOutput) else "dict", items]
    if isinstance(value, tuple | list):
        items = [outline(each, f"{path}/{at}", arguments, found) for at, each in enumerate(value)]
        return ["tuple" if isinstance(value, tuple) else "list", items]
    found[path] = value if isinstance(value, torch.Tensor) else None
    if isinstance(value, torch.Tensor):
        return ["tensor", path, list(value.shape), dtype_name(value.dtype)]
    if isinstance(value, bool | int | float | str | None):
        return value
    return next((["argument", name] for name, each in arguments.items() if each is value), None)


def filled(node: Outline, arguments: Arguments, tensor: Callable[[str, list[int], torch.dtype], torch.Tensor]) -> Any:
    if not isinstance(node, list):
        return node
    if node[0] == "tensor":
        return tensor(node[1], node[2], getattr(torch, node[3]))
    if node[0] == "argument":
        return arguments[node[1]]
    if node[0] in ("tuple", "list"):
        return (tuple if node[0] == "tuple" else list)(filled(each, arguments, tensor) for each in node[1])
    items = {key: filled(each, arguments, tensor) for key, each in node[1]}
    return items if node[0] == "dict" else _output_class(node[0], ModelOutput)(**items)


def _output_class(name: str, base: Any) -> Any:
    inner = (each if each.__name__ == name else _output_class(name, each) for each in base.__subclasses__())
    return next(filter(None, inner), None)
