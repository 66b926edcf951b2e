"""Turns a tape into a few calls over fixed memory."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tensorherd.worker.engine.kernels.program import Program
from tensorherd.worker.engine.recording.fusion import optimise
from tensorherd.worker.engine.recording.memory import reserve
from tensorherd.worker.engine.recording.tape import Buffer, Kind, Operation, View, record
from tensorherd.worker.engine.recording.trees import leaves, mapped

ALIGNMENT = 64
SPARE, MOST_SPARE_BYTES = 256, 2**30


class Workspace:
    """Memory for intermediates, shared by the replays of one stage, which never run at once."""

    def __init__(self) -> None:
        self._memory = reserve(ALIGNMENT)

    def at_least(self, size: int) -> torch.Tensor:
        """Only what is touched is resident, so it leaves room for the larger steps that are recorded later."""
        if size > len(self._memory):
            self._memory = reserve(max(size, min(size * SPARE, MOST_SPARE_BYTES)))
        return self._memory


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


def _call_torch(function: Any, args: Any, kwargs: Any, results: Sequence[torch.Tensor]) -> None:
    for result, value in zip(results, leaves(torch.Tensor, function(*args, **kwargs)), strict=True):
        result.copy_(value)


class Replay:
    """One step of fixed shapes. Fill `inputs`, and call it; the result lasts until the workspace is next used."""

    def __init__(self, step: Callable[[], Any], inputs: Iterable[torch.Tensor], workspace: Workspace) -> None:
        operations, result = record(step, inputs)
        self.operations = optimise(operations, result)
        """They also keep alive the constants that instructions address."""
        self._offsets, size = place(self.operations, result)
        self._memory = workspace.at_least(size)
        self._result = self._bind(result)
        self._calls: list[Callable[[], object]] = []
        for is_native, run in itertools.groupby(self.operations, lambda each: each.kind is Kind.NATIVE):
            if is_native:
                self._calls.append(Program([each.function(*self._bind(each.args)) for each in run]))
            else:
                self._calls.extend(map(self._python_call, run))

    def __call__(self) -> Any:
        for call in self._calls:
            call()
        return self._result

    def _python_call(self, operation: Operation) -> Callable[[], object]:
        args, kwargs = self._bind(operation.args), self._bind(operation.kwargs)
        if operation.kind is Kind.TORCH:
            return functools.partial(_call_torch, operation.function, args, kwargs, self._bind(operation.results))
        return functools.partial(operation.function, *args, **kwargs)

    def _bind(self, value: Any) -> Any:
        def tensor(view: View) -> torch.Tensor:
            fixed = view.buffer.fixed
            storage = (self._memory if fixed is None else fixed).untyped_storage()
            start = view.offset + (self._offsets[view.buffer] // view.dtype.itemsize if fixed is None else 0)
            return torch.empty(0, dtype=view.dtype).set_(storage, start, view.shape, view.strides)

        return mapped(View, tensor, value)
