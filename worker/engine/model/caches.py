"""transformers' own caches, on a stage that has only some of their layers."""

import functools
from typing import Any

import torch
from transformers import Cache

from tensorherd.worker.engine.recording.trees import leaves

ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
"""The names by which models take one."""


def is_cache(value: object) -> bool:
    return isinstance(value, Cache) or type(value).__name__.endswith("Cache")


def held_bytes(value: Any) -> int:
    """Of the caches among some values."""
    if isinstance(value, list):
        return sum(held_bytes(each) for each in value if is_cache(each))
    own = [vars(value), *map(vars, getattr(value, "layers", ()) if "layers" in vars(value) else ())]
    floats = (each.nbytes for each in leaves(torch.Tensor, own) if each.is_floating_point())
    return sum(floats) + held_bytes(list(vars(value).values()))


def catch_up(cache: Any, length: int) -> None:
    """The layers of other stages hold nothing, yet the model asks any layer for the length of the sequence."""
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        if not any(each.is_floating_point() and each.numel() for each in leaves(torch.Tensor, vars(layer))):
            layer.get_seq_length = functools.partial(int, length)
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length = length
            if isinstance(getattr(layer, "has_previous_state", None), dict):
                layer.has_previous_state = dict.fromkeys(layer.has_previous_state, True)
