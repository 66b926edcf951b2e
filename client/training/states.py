"""A training state as a tree of JSON and named tensors, and back. Nothing in it is pickled."""

import base64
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


def state_of(key: str, state: Mapping[str, Any]) -> Any:
    """Of a model and its optimizer, with the names that they have under any wrapper."""
    if isinstance(value := state[key], torch.nn.Module):
        return dcp.get_model_state_dict(value)
    if isinstance(value, torch.optim.Optimizer) and (model := _model_of(value, state)):
        fresh, found = not value.state, dcp.get_optimizer_state_dict(model, value)
        if fresh:  # torch has made it take a step of size zero, which would count.
            value.state.clear()
        return found | {"state": {}} if fresh else found
    return value.state_dict() if hasattr(value, "state_dict") else value


def template_of(key: str, state: Mapping[str, Any]) -> Any:
    """With a tensor, sharded as it is here, for all that a checkpoint may hold."""
    if isinstance(value := state[key], torch.optim.Optimizer) and (model := _model_of(value, state)):
        value.zero_grad()
        return dcp.get_optimizer_state_dict(model, value)
    return state_of(key, state)


def load_into(key: str, state: dict[str, Any], loaded: Any) -> None:
    if isinstance(value := state[key], torch.nn.Module):
        dcp.set_model_state_dict(value, loaded)
    elif isinstance(value, torch.optim.Optimizer) and (model := _model_of(value, state)):
        dcp.set_optimizer_state_dict(model, value, loaded, options=_LENIENT)
    elif hasattr(value, "load_state_dict"):
        value.load_state_dict(loaded)
    elif isinstance(value, torch.Tensor):
        value.detach().copy_(loaded)
    elif isinstance(value, dict) and isinstance(loaded, dict):
        for name in value.keys() & loaded.keys():
            if isinstance(value[name], torch.Tensor):
                value[name].detach().copy_(loaded.pop(name))
        value.update(loaded)
    else:
        state[key] = loaded


def flatten(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """The tree. Its tensors go into `tensors` by their paths."""
    if isinstance(value, torch.Tensor | np.ndarray):
        if path in tensors:
            raise InvalidRequest(f"two tensors are named {path[:200]}")
        tensors[path] = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.ascontiguousarray(value))
        return {"tensor" if isinstance(value, torch.Tensor) else "array": path}
    if isinstance(value, Mapping):
        pairs = [[flatten(key, path, {}), flatten(each, f"{path}/{key}", tensors)] for key, each in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if kind := next((name for name, each in _COLLECTIONS.items() if isinstance(value, each)), None):
        return {kind: [flatten(each, f"{path}/{at}", tensors) for at, each in enumerate(value)]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value := value.item() if isinstance(value, np.generic) else value, str | int | float | None):
        return value
    raise InvalidRequest(f"{path[:200]} is a {type(value).__name__}, which only pickle could store")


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
