"""A training state as a tree of JSON and named tensors, and back. Nothing in it is pickled."""

import base64
import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import state_dict as dcp

from tensorherd.errors import InvalidRequest

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "list": list, "set": set}
_LENIENT = dcp.StateDictOptions(strict=False)


def _model_of(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> torch.nn.Module | None:
    own = {id(each) for group in optimizer.param_groups for each in group["params"]}
    models = (each for each in state.values() if isinstance(each, torch.nn.Module))
    return next((each for each in models if own <= set(map(id, each.parameters()))), None)


def _optimizer_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> tuple[Any, bool]:
    """And whether it is made up: torch has a fresh optimizer take a step of size zero, which must not count."""
    fresh, found = not optimizer.state, dcp.get_optimizer_state_dict(model, optimizer)
    if fresh:
        optimizer.state.clear()
    return found, fresh


def state_of(key: str, state: Mapping[str, Any]) -> Any:
    """Of a model and its optimizer, with the names that they have under any wrapper."""
    if isinstance(value := state[key], torch.nn.Module):
        return dcp.get_model_state_dict(value)
    if isinstance(value, torch.optim.Optimizer) and (model := _model_of(value, state)):
        found, fresh = _optimizer_state(model, value)
        return found | {"state": {}} if fresh else found
    return value.state_dict() if hasattr(value, "state_dict") else value


def template_of(key: str, state: Mapping[str, Any]) -> Any:
    """With a tensor, sharded as it is here, for all that a checkpoint may hold."""
    if isinstance(value := state[key], torch.optim.Optimizer) and (model := _model_of(value, state)):
        value.zero_grad()
        return _optimizer_state(model, value)[0]
    return state_of(key, state)


def load_into(key: str, state: dict[str, Any], loaded: Any) -> None:
    if isinstance(value := state[key], torch.nn.Module):
        dcp.set_model_state_dict(value, loaded)
    elif isinstance(value, torch.optim.Optimizer) and (model := _model_of(value, state)):
        dcp.set_optimizer_state_dict(model, value, loaded, options=_LENIENT)
    elif hasattr(value, "load_state_dict"):
        value.load_state_dict(loaded)
    elif any(isinstance(value, kind) and isinstance(loaded, kind) for kind in (dict, set, list)):
        value.clear()
        (value.extend if isinstance(value, list) else value.update)(loaded)
    else:
        state[key] = loaded


def flatten(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """The tree. Its tensors go into `tensors` by their paths."""
    if isinstance(value, torch.Tensor | np.ndarray):
        if path in tensors:
            raise InvalidRequest(f"two tensors are named {path[:200]}")
        tensors[path] = value if isinstance(value, torch.Tensor) else _from_array(value, path)
        return {"tensor" if isinstance(value, torch.Tensor) else "array": path}
    if isinstance(value, Mapping):
        pairs = [[_label(key, path), flatten(each, f"{path}/{key}", tensors)] for key, each in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, set):  # Each process has an order of its own.
        return {"set": sorted((_label(each, path) for each in value), key=json.dumps)}
    if kind := next((name for name, each in _COLLECTIONS.items() if isinstance(value, each)), None):
        return {kind: [flatten(each, f"{path}/{at}", tensors) for at, each in enumerate(value)]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value := value.item() if isinstance(value, np.generic) else value, str | int | float | None):
        return value
    raise InvalidRequest(f"{path[:200]} is a {type(value).__name__}, which only pickle could store")


def _label(value: Any, path: str) -> Any:
    """A key, or a member of a set."""
    tree = flatten(value, path, tensors := dict[str, torch.Tensor]())
    if tensors:
        raise InvalidRequest(f"{path[:200]} has a tensor as a key, which nothing could find again; give it a name")
    return tree


def _from_array(array: np.ndarray[Any, Any], path: str) -> torch.Tensor:
    try:
        return torch.from_numpy(np.require(array, requirements=("C", "W")))
    except (TypeError, ValueError):
        raise InvalidRequest(f"{path[:200]} is an array of {array.dtype}, which cannot be stored") from None


def rebuild(tree: Any, tensor: Callable[[str], torch.Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    [(kind, inner)] = tree.items()
    if kind in ("tensor", "array"):
        return tensor(inner) if kind == "tensor" else tensor(inner).numpy()
    if kind in ("dict", "counter"):
        found = {rebuild(key, tensor): rebuild(each, tensor) for key, each in inner}
        return Counter(found) if kind == "counter" else found
    return base64.b64decode(inner) if kind == "bytes" else _COLLECTIONS[kind](rebuild(each, tensor) for each in inner)
