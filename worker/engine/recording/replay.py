"""Turns a tape into a few calls over fixed memory."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch

from tensorherd.worker.engine.recording.fusion import Kernels, optimise
from tensorherd.worker.engine.recording.tape import Buffer, Kind, Operation, View, record
from tensorherd.worker.engine.recording.trees import leaves, mapped

ALIGNMENT = 256
Call = Callable[[], Any]
"""Operations over their memory."""


class Runner(Protocol):
    """How a device runs the replays of one stage, which never run at once."""

    @property
    def kernels(self) -> Kernels: ...

    @property
    def joined(self) -> Collection[Kind]:
        """Neighbouring operations of these kinds become one call."""

    def memory(self, size: int) -> torch.Tensor:
        """At least so many bytes, for intermediates."""

    def join(self, calls: Sequence[Call]) -> Call: ...


def place(operations: Sequence[Operation], result: Any) -> tuple[dict[Buffer, int], int]:
    """Give each buffer the lowest offset that is free for as long as it lives. Also return the size of them all."""
    last_use = {view.buffer: index for index, each in enumerate(operations) for view in each.views}
    last_use |= {view.buffer: len(operations) for view in leaves(View, result)}
    offsets: dict[Buffer, int] = {}
    alive: list[Buffer] = []
    size = 0
    for index, views in enumerate([*(each.views for each in operations), leaves(View, result)]):
        alive = [buffer for buffer in alive if last_use[buffer] >= index]
        for buffer in (view.buffer for view in views):
            if buffer.fixed is not None or buffer in offsets:
                continue
            offset = 0
            for other in sorted(alive, key=offsets.__getitem__):
                if offset + buffer.size <= offsets[other]:
                    break
                offset = max(offset, -(-(offsets[other] + other.size) // ALIGNMENT) * ALIGNMENT)
            offsets[buffer], size = offset, max(size, offset + buffer.size)
            alive.append(buffer)
    return offsets, -(-size // ALIGNMENT) * ALIGNMENT


@functools.cache
def _writing(function: Any) -> tuple[Any, list[str]] | None:
    """The overload of an aten operation that is given the tensors for its results, and their names."""
    packet, taken = function.overloadpacket, [(each.name, each.type) for each in function._schema.arguments]
    for overload in (getattr(packet, name) for name in packet.overloads()):
        arguments = overload._schema.arguments
        outs = [each.name for each in arguments if each.is_out and each.type == torch.TensorType.get()]
        if outs and [(each.name, each.type) for each in arguments if not each.is_out] == taken:
            return None if torch.Tag.generated in overload.tags else (overload, outs)
    return None


def _copy_results(function: Any, args: Any, kwargs: Any, results: Sequence[torch.Tensor]) -> None:
    for result, value in zip(results, leaves(torch.Tensor, function(*args, **kwargs)), strict=True):
        result.copy_(value)


def _torch_call(function: Any, args: Any, kwargs: Any, results: Sequence[torch.Tensor]) -> Call:
    if function in (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default):
        return functools.partial(results[0].copy_, args[0])
    if writing := _writing(function):
        return functools.partial(writing[0], *args, **kwargs, **dict(zip(writing[1], results, strict=True)))
    return functools.partial(_copy_results, function, args, kwargs, results)


class Replay:
    """One step of fixed shapes. Fill `inputs`, and call it; the result lasts until the runner is next used."""

    def __init__(self, step: Callable[[], Any], inputs: Sequence[torch.Tensor], runner: Runner) -> None:
        operations, result = record(step, inputs)
        self.operations = optimise(operations, result, runner.kernels)
        """They also keep alive the constants that kernels address."""
        self._offsets, size = place(self.operations, result)
        self._memory = runner.memory(size)
        self._result = self._bind(result)
        self._calls: list[Call] = []
        for joins, run in itertools.groupby(self.operations, lambda each: each.kind in runner.joined):
            calls = list(map(self._call, run))
            self._calls += [runner.join(calls)] if joins else calls

    def __call__(self) -> Any:
        for call in self._calls:
            call()
        return self._result

    def _call(self, operation: Operation) -> Call:
        args, kwargs = self._bind(operation.args), self._bind(operation.kwargs)
        if operation.kind is Kind.TORCH:
            return _torch_call(operation.function, args, kwargs, self._bind(operation.results))
        return functools.partial(operation.function, *args, **kwargs)

    def _bind(self, value: Any) -> Any:
        def tensor(view: View) -> torch.Tensor:
            fixed = view.buffer.fixed
            storage = (self._memory if fixed is None else fixed).untyped_storage()
            start = view.offset + (self._offsets[view.buffer] // view.dtype.itemsize if fixed is None else 0)
            return self._memory.new_empty(0, dtype=view.dtype).set_(storage, start, view.shape, view.strides)

        return mapped(View, tensor, value)
