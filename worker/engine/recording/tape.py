"""Records the operations of one step, so that later steps need not run the model's Python.

Views cost nothing, what depends only on constants is computed once, and a step that reads its own data in Python
cannot be recorded. Code that must do so runs through `opaque`.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tensorherd.worker.engine.kernels.program import Program
from tensorherd.worker.engine.kernels.vectors import Instruction
from tensorherd.worker.engine.recording.memory import give_back
from tensorherd.worker.engine.recording.trees import leaves, mapped

MAX_FOLDED_VALUES = 2**16
"""A larger constant is computed at each step, since every tape would keep its own copy."""
MAX_STRANDED_BYTES = 2**25
"""What a tape notes of each intermediate lands between them, so the heap would grow by all of them."""


class Unrecordable(Exception):
    """The step's control flow or shapes depend on its data."""


@dataclass(eq=False)
class Buffer:
    """Memory whose content changes from step to step."""

    size: int
    fixed: torch.Tensor | None = None
    """Set for an input, which keeps its place."""
    writes: int = 0


@dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Kind(enum.Enum):
    TORCH = "an aten operation that returns its results"
    IN_PLACE = "an aten operation that writes to an argument"
    NATIVE = "encodes an instruction for our kernels on a CPU, or launches one on a GPU"
    OPAQUE = "Python that writes to its first argument"


@dataclass(frozen=True, eq=False)
class Operation:
    kind: Kind
    function: Any
    args: tuple[Any, ...]
    results: tuple[View, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def views(self) -> list[View]:
        return leaves(View, (self.args, self.kwargs, self.results))


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []
        self._allocated, self._device = 0, inputs[0].device
        # A weak reference lets an intermediate's memory go, yet keeps its identity from being reused.
        self._buffers = {_identity(each): Buffer(each.untyped_storage().nbytes(), each) for each in inputs}

    def varies(self, tensor: torch.Tensor) -> bool:
        return _identity(tensor) in self._buffers

    def describe(self, value: Any) -> Any:
        """Replace the tensors that vary with views, and leave constants as they are."""

        def one(tensor: torch.Tensor) -> Any:
            buffer = self._buffers.get(_identity(tensor))
            layout = (tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
            return tensor if buffer is None else View(buffer, *layout)

        return mapped(torch.Tensor, one, value)

    def append(self, kind: Kind, function: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> None:
        results = tuple(leaves(View, self.describe(written)))
        for result in results:
            result.buffer.writes += 1
        self.operations.append(Operation(kind, function, self.describe(tuple(args)), results, self.describe(kwargs)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = _tensors((args, kwargs))
        varying = any(map(self.varies, operands))
        if varying and {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            plain_indexing = func is torch.ops.aten.index.Tensor and all(t.dtype != torch.bool for t in operands[1:])
            if not plain_indexing:
                raise Unrecordable(str(func))
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            changed = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
            written = _tensors([named.get(name) for name in changed])
            if not all(map(self.varies, written)):
                raise Unrecordable(f"{func} changes a constant")
            self.append(Kind.IN_PLACE, func, args, kwargs, written)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        known = set(map(_identity, operands))
        fresh = [each for each in _tensors(result) if _identity(each) not in known]
        if fresh and (varying or not operands or sum(each.numel() for each in fresh) > MAX_FOLDED_VALUES):
            if any(each.device != self._device for each in fresh):
                raise Unrecordable(f"{func} makes a tensor on another device")
            self._buffers |= {_identity(each): Buffer(each.untyped_storage().nbytes()) for each in fresh}
            self._allocated += sum(each.nbytes for each in fresh if each.is_cpu)
            if self._allocated > MAX_STRANDED_BYTES:
                self._allocated = 0
                give_back()
            if func is torch.ops.aten.empty.memory_format:
                result.zero_()  # Kernels do not run while recording, and what follows may index by their results.
            else:
                self.append(Kind.TORCH, func, args, kwargs, _tensors(result))
        return result


class _NoPeeking(TorchFunctionMode):
    """These read a tensor without passing the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = _recorder.get()
        if getattr(func, "__name__", "") in ("tolist", "numpy", "__array__") and recorder and recorder.varies(args[0]):
            raise Unrecordable(func.__name__)
        return func(*args, **(kwargs or {}))


def _identity(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _tensors(value: Any) -> list[torch.Tensor]:
    return leaves(torch.Tensor, value)


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def record(step: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> tuple[list[Operation], Any]:
    """Return the operations of `step`, and its result in terms of views."""
    recorder = _Recorder(inputs)
    token = _recorder.set(recorder)
    try:
        with _NoPeeking(), recorder:
            result = step()
    finally:
        _recorder.reset(token)
    return recorder.operations, recorder.describe(result)


def recorded(tensor: torch.Tensor) -> bool:
    """Whether a tape is being made on which `tensor` varies."""
    recorder = _recorder.get()
    return recorder is not None and recorder.varies(tensor)


def _noted(kind: Kind, function: Callable[..., object], out: torch.Tensor, *args: Any) -> bool:
    if recorder := _recorder.get():
        recorder.append(kind, function, (out, *args), {}, [out])
    return recorder is not None


def native(encode: Callable[..., Instruction], out: torch.Tensor, *args: Any) -> torch.Tensor:
    """Run a kernel of the CPU's that writes to `out`, or record it."""
    if not _noted(Kind.NATIVE, encode, out, *args):
        Program([encode(out, *args)])()
    return out


def launch(launcher: Callable[..., None], out: torch.Tensor, *args: Any) -> torch.Tensor:
    """Give a GPU work that writes to `out`, or record that."""
    if not _noted(Kind.NATIVE, launcher, out, *args):
        launcher(out, *args)
    return out


def opaque(function: Callable[..., None], out: torch.Tensor, *args: Any) -> torch.Tensor:
    """Run Python that writes to `out`, or record that it must run at each step."""
    if not _noted(Kind.OPAQUE, function, out, *args):
        function(out, *args)
    return out
