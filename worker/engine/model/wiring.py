"""Finds which layer needs which weight, and which output of another layer, by following a pass through the model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tensorherd.errors import UnsupportedModel
from tensorherd.worker.engine.model.outlines import Arguments, Outline, outline
from tensorherd.worker.engine.model.relay import yielded
from tensorherd.worker.engine.recording.trees import leaves, mapped

END = 2**30
"""Stands for what follows the last layer."""
_aten = torch.ops.aten
_SHAPE_ONLY = {
    *(_aten.new_zeros, _aten.new_ones, _aten.new_empty, _aten.new_full),
    *(_aten.zeros_like, _aten.ones_like, _aten.empty_like, _aten.full_like),
}
_HEAVY = {_aten.mm, _aten.bmm, _aten.addmm, _aten.convolution, _aten._scaled_dot_product_flash_attention_for_cpu}
HEAVY_VALUES = 2**18


def _storages(value: Any) -> list[StorageWeakRef]:
    return [StorageWeakRef(each.untyped_storage()) for each in leaves(torch.Tensor, value)]


class Wiring(TorchDispatchMode):
    """Each tensor is marked with the weights and the layers' outputs that it was made of, since the last layer."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights = {_storages(tensor)[0]: name for name, tensor in weights.items()}
        self._marks = {storage: frozenset([name]) for storage, name in self._weights.items()}
        self._inside: int | None = None
        self._latest = -1
        self.users: dict[str, set[int]] = defaultdict(set)
        """By a weight's name or an output's path."""
        self.read: set[str] = set()
        """The weights that an operation of torch was given."""
        self.paths: set[str] = set()
        self.outlines: dict[str, Outline] = {}
        self.shapes: dict[str, tuple[torch.Size, torch.dtype]] = {}
        """These two are of the latest pass."""

    @property
    def last_use(self) -> dict[str, int]:
        return {path: max(self.users[path], default=-1) for path in self.paths}

    def follow(self, run: Callable[[], Any]) -> Any:
        self._latest, self.outlines, self.shapes = -1, {}, {}
        with self:
            self._use(self._marks_of(result := run()), END)
        return result

    def through(self, index: int, call: Callable[[], Any], arguments: Arguments) -> Any:
        if index <= self._latest or self._inside is not None:
            raise UnsupportedModel("its layers do not run once each, in order")
        self._inside = self._latest = index
        self._use(
            self._marks_of([dict(each) if isinstance(each, Mapping) else each for each in arguments.values()]), index
        )
        found: dict[str, torch.Tensor | None] = {}
        self.outlines[str(index)] = outline(made := yielded(call, arguments), str(index), arguments, found)
        self._inside = None
        self.paths.update(found)
        for path, tensor in found.items():
            if tensor is not None:
                self._mark(tensor, [path])
                self.shapes[path] = (tensor.shape, tensor.dtype)
        return made[0]

    def note_product(self, name: str, inputs: Any, output: Any) -> None:
        """Of one of our matrices, which torch does not see."""
        self._flow(self._marks_of(inputs) | {name}, output)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in _SHAPE_ONLY:
            return func(*args, **kwargs)
        operands = leaves(torch.Tensor, (args, kwargs))
        self.read.update(self._weights[each] for each in _storages(operands) if each in self._weights)
        if func.overloadpacket in _HEAVY and max(each.numel() for each in operands) > HEAVY_VALUES:
            hollow = mapped(torch.Tensor, lambda each: torch.empty_like(each, device="meta"), (args, kwargs))
            made = func(*hollow[0], **hollow[1])  # Without weights, the values mean nothing.
            result = mapped(torch.Tensor, lambda each: torch.zeros_like(each, device=operands[0].device), made)
        else:
            result = func(*args, **kwargs)
        self._flow(self._marks_of(operands), result)
        return result

    def _flow(self, marks: frozenset[str], result: Any) -> None:
        if self._inside is not None:
            self._use(marks, self._inside)
        elif marks:
            self._mark(result, marks)

    def _marks_of(self, value: Any) -> frozenset[str]:
        return frozenset[str]().union(*(self._marks.get(each, ()) for each in _storages(value)))

    def _mark(self, value: Any, marks: Iterable[str]) -> None:
        for storage in _storages(value):
            self._marks[storage] = self._marks.get(storage, frozenset()).union(marks)

    def _use(self, marks: Iterable[str], user: int) -> None:
        for mark in marks:
            self.users[mark].add(user)
