"""Puts a checkpoint into a state. The tensors and arrays that are there are filled, so whoever holds them sees it."""

import contextlib
from typing import Any

import torch

from tensorherd.client.training import states
from tensorherd.client.training.saved import Saved, first_names
from tensorherd.errors import InvalidRequest, NotFound
from tensorherd.weights.source import TensorInfo

Tensors = dict[str, torch.Tensor]


def restore(saved: Saved, state: dict[str, Any]) -> None:
    trees, own = saved.index["state"], Tensors()
    if absent := state.keys() - trees.keys():
        raise NotFound(f"the checkpoint has no {min(absent)!r}; it has {', '.join(trees)}")
    plain = [key for key, each in state.items() if not hasattr(each, "load_state_dict")]
    for key in sorted(state, key=plain.__contains__):
        with contextlib.suppress(InvalidRequest):  # What is there now is only replaced.
            states.flatten(states.template_of(key, state), key, own)
    _check_fit(saved, own, [key for key, each in state.items() if isinstance(each, torch.nn.Module)])
    fillable = _fillable(saved, own, plain)

    def tensor(path: str) -> torch.Tensor:
        loaded = saved.load(path, own.get(path))
        if path not in fillable:
            return loaded
        own[path].detach().copy_(loaded)
        return own[path]

    for key in state:
        states.load_into(key, state, states.rebuild(trees[key], tensor))


def _fillable(saved: Saved, own: Tensors, plain: list[str]) -> set[str]:
    """Not one that is another's too, such as a model's own weights that stand in for its best ones so far."""
    stored = {path: each.get("alias", path) for path, each in saved.index["tensors"].items()}
    return {
        path
        for path, first in first_names(own).items()
        if path.partition("/")[0] in plain and path in stored and stored[path] == stored.get(first)
        if _can_take(own[path], saved.infos[path])
    }


def _can_take(tensor: torch.Tensor, info: TensorInfo) -> bool:
    """Floats are converted, as a model's are."""
    dtype = getattr(torch, info.dtype)
    alike = tensor.dtype == dtype or (tensor.is_floating_point() and dtype.is_floating_point)
    return bool(alike) and tuple(tensor.shape) == info.shape and not tensor.is_meta


def _check_fit(saved: Saved, own: Tensors, models: list[str]) -> None:
    """Before anything has been changed."""
    for path in (path for path in own.keys() ^ saved.infos.keys() if path.partition("/")[0] in models):
        raise InvalidRequest(f"{path} is only in the {'model' if path in own else 'checkpoint'}")
    for path in own.keys() & saved.infos.keys():
        stands_in = path.partition("/")[0] not in models and not (own[path].ndim and own[path].numel())
        if tuple(own[path].shape) != saved.infos[path].shape and not stands_in:
            raise InvalidRequest(
                f"{path} has the shape {list(own[path].shape)}, and in the checkpoint {list(saved.infos[path].shape)}"
            )
