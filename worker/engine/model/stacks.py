"""Finds the lists of layers between which a model may be cut."""

import re
from typing import Any

from torch import nn

from tensorherd.errors import UnsupportedModel
from tensorherd.v1.model_pb2 import Method


def _lists(root: nn.Module) -> list[nn.ModuleList]:
    """The outermost ones."""
    return [
        found
        for child in root.children()
        for found in ([child] if isinstance(child, nn.ModuleList) else _lists(child))
        if next(found.parameters(), None) is not None
    ]


def main_stack(model: Any) -> nn.ModuleList:
    """The decoder's that holds the most parameters."""
    if not (stacks := _lists(model.get_decoder()) or _lists(model)):
        raise UnsupportedModel("it has no list of layers")
    return max(stacks, key=lambda stack: sum(each.numel() for each in stack.parameters()))


def candidates(model: Any, method: Method) -> list[nn.Module]:
    """Those that turn out to run are the model's layers."""
    if method.cutting == Method.NOWHERE:
        return []
    stacks = [main_stack(model)] if method.cutting == Method.MAIN_STACK else _lists(model)
    blocks = (each for stack in stacks for each in stack if method.cutting == Method.MAIN_STACK or [*each.children()])
    return list(dict.fromkeys(blocks))


def tower(name: str, method: Method) -> str:
    """The part of the model that a layer of this name belongs to."""
    for found, pattern in {"vision": "vis(ion|ual)|image", "audio": "audio|speech", "text": "text_model"}.items():
        if re.search(pattern, name) and (found != "text" or method.decoding == Method.NONE):
            return found
    return "encoder" if method.decoding == Method.NONE or ("encoder" in name and "decoder" not in name) else "decoder"
