"""One stage's part in a pass of the whole model.

Every stage runs the model's own `forward` from the start. A layer of an earlier stage returns what it did there, as
far as anything still needs that, and zeros otherwise. The pass is left at the first layer of a later stage.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from transformers.utils.generic import ModelOutput

from tensorherd.errors import InvalidRequest
from tensorherd.worker.engine.model.outlines import Arguments, Outline, filled, outline

Tensors = dict[str, torch.Tensor]


class Left(BaseException):
    """Leaves the model's forward pass."""


def yielded(call: Callable[[], Any], arguments: Arguments) -> tuple[Any, dict[str, dict[Any, Any]]]:
    """A layer's output, and what it put into dicts that it was given, such as keys and values for other layers."""
    shared = {k: v for k, v in arguments.items() if isinstance(v, MutableMapping) and not isinstance(v, ModelOutput)}
    before, output = {name: dict(each) for name, each in shared.items()}, call()
    changes = {name: {k: v for k, v in each.items() if before[name].get(k) is not v} for name, each in shared.items()}
    return output, {name: each for name, each in changes.items() if each}


class Relay:
    """`last_use` is the last layer that needs each path. A path starts with its layer, and a `+` for each repeat."""

    def __init__(
        self,
        own: range,
        count: int,
        last_use: Mapping[str, int],
        device: torch.device,
        resize: Callable[[list[int]], list[int]] = list,
    ) -> None:
        self._own, self._is_last, self._last_use, self._device = own, own.stop == count, last_use, device
        self._resize, self._calls = resize, Counter[int]()
        self._copies: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self.outlines: dict[str, Outline] = {}
        self.tensors: Tensors = {}

    def through(self, index: int, call: Callable[[], Any], arguments: Arguments) -> Any:
        key = f"{index}{'+' * self._calls[index]}"
        self._calls[index] += 1
        if index >= self._own.stop:
            raise Left
        if index < self._own.start:
            if key not in self.outlines:
                raise InvalidRequest("for this input the model goes back to an earlier stage; deploy it with fewer")
            output, changes = filled(self.outlines[key], arguments, self._tensor)
            for name, change in changes.items():
                arguments[name].update(change)
            return output
        if self._is_last:
            return call()
        found: dict[str, torch.Tensor | None] = {}
        self.outlines[key] = outline(made := yielded(call, arguments), key, arguments, found)
        self.tensors |= {path: self._copy(t) for path, t in found.items() if t is not None and self._goes_on(path)}
        return made[0]

    def carried(self) -> Tensors:
        return {path: tensor for path, tensor in self.tensors.items() if self._goes_on(path)}

    def pack(self) -> tuple[str, Tensors]:
        """For the next stage. A tensor that several layers return goes once."""
        carried, firsts = self.carried(), dict[int, str]()
        names = {path: firsts.setdefault(id(tensor), path) for path, tensor in carried.items()}
        return json.dumps([self.outlines, names]), {name: carried[name] for name in firsts.values()}

    def unpack(self, text: str, tensors: Mapping[str, torch.Tensor]) -> None:
        self.outlines, names = json.loads(text) if text else ({}, {})
        moved = {name: tensors[name].to(self._device) for name in set(names.values())}
        self.tensors = {path: moved[name] for path, name in names.items()}

    def _goes_on(self, path: str) -> bool:
        return self._last_use.get(path.replace("+", ""), self._own.stop) >= self._own.stop and not self._is_last

    def _tensor(self, path: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        if path not in self.tensors:
            return torch.zeros(self._resize(shape), dtype=dtype, device=self._device)
        return self._copy(self.tensors[path]) if self._goes_on(path) else self.tensors[path]

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """The model may change it in place, and the next stage will do that again."""
        if (key := (id(tensor), tensor._version)) not in self._copies:
            self._copies[key] = (tensor, tensor.clone())
        return self._copies[key][1]
