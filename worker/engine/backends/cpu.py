"""float32 on a CPU, through our own kernels. Weights keep the width that the checkpoint gave them.

Floats are widened as they are read, and quantised weights multiply in integers. Each output is one chain of
multiply-adds, so its bits depend on neither the batch nor the threads.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tensorherd.sizes import PAGE_TOKENS
from tensorherd.worker.engine.backends.backend import AttentionShape, Matrix, Recorder, Take
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.formats.quantising import Form, Quantised
from tensorherd.worker.engine.kernels import attention, experts, levels, matmul, panels
from tensorherd.worker.engine.kernels.panels import COLUMNS
from tensorherd.worker.engine.recording.memory import Slabs, reserve
from tensorherd.worker.engine.recording.programs import Programs
from tensorherd.worker.engine.recording.replay import Replay
from tensorherd.worker.engine.recording.tape import native, opaque

_EVERY_ROW = torch.tensor([2**62])


def packed_dtype(stored: str) -> str:
    return stored if stored in panels.FORMATS[: panels.INT16] else "float32"


class PackedMatrix:
    def __init__(self, outputs: int, inputs: int, form: Form, take: Take) -> None:
        name, group = packed_dtype(form.name), min(form.group, inputs)
        self._inputs, self._form = inputs, Form(name, group)
        layout = levels.Layout(inputs, group) if name.startswith("int") else None
        self._pack = layout.pack if layout else panels.pack
        self._unpack = layout.unpack if layout else panels.unpack
        count, dtype = -(-outputs // COLUMNS), torch.uint8 if group else getattr(torch, name)
        line = panels.LINE_BYTES[panels.FORMATS.index(name)] // dtype.itemsize
        self._panels = take((count, layout.width if layout else inputs, line), dtype)
        self._scales = take((count, -(-inputs // form.group), COLUMNS), torch.int32) if form.group else None
        self._no_bias = _zeros_for(count * COLUMNS)
        self.weights, self.outputs = (name, self._panels, self._scales, group), outputs

    def fill(self, first: int, rows: torch.Tensor | Quantised) -> None:
        values = rows.levels if isinstance(rows, Quantised) else rows
        own = slice(first // COLUMNS, -(-(first + len(values)) // COLUMNS))
        self._pack(values, self._panels[own], self._form.name)
        if isinstance(rows, Quantised) and self._scales is not None:
            panels.pack(rows.scales, self._scales[own], "int32")

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, live: torch.Tensor | None = None) -> torch.Tensor:
        if x.dtype != torch.float32 or x.shape[-1] != self._inputs:
            raise ValueError(f"expected float32 rows of {self._inputs}, not {x.dtype} {list(x.shape)}")
        if bias is not None and len(bias) < len(self._no_bias):
            bias = torch.cat([bias, self._no_bias[len(bias) :]])
        out = torch.empty((*x.shape[:-1], self.outputs), dtype=torch.float32)
        operands = (self._no_bias if bias is None else bias, _EVERY_ROW if live is None else live)
        return native(matmul.encode, out, x.contiguous(), *operands, *self.weights)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return opaque(self._gather, torch.empty((*indices.shape, self._inputs), dtype=torch.float32), indices)

    def _gather(self, out: torch.Tensor, indices: torch.Tensor) -> None:
        rows = self._unpack(self._panels, indices, self._form.name)
        if self._scales is not None:
            rows = Quantised(self._form, rows, panels.unpack(self._scales, indices, "int32")).widened()
        out.copy_(rows)


class _PackedExperts:
    def __init__(self, matrices: Sequence[PackedMatrix]) -> None:
        self._matrices, self._table = matrices, torch.empty(0)

    def __call__(
        self, x: torch.Tensor, chosen: torch.Tensor, biases: torch.Tensor | None, live: torch.Tensor | None
    ) -> torch.Tensor:
        first = self._matrices[0]
        if not len(self._table):  # The biases are loaded after the matrices.
            self._biases = np.zeros((len(self._matrices), -(-first.outputs // COLUMNS) * COLUMNS), np.float32)
            self._biases[:, : first.outputs] = 0 if biases is None else biases.numpy(force=True)
            self._table = torch.from_numpy(np.array(list(map(_addresses, self._matrices, self._biases))))
        out = torch.empty((*chosen.shape, first.outputs), dtype=torch.float32)
        operands = (
            x.float().contiguous(),
            chosen.long().contiguous(),
            self._table,
            _EVERY_ROW if live is None else live,
        )
        return native(experts.encode, out, *operands, *first.weights)


def _addresses(matrix: PackedMatrix, bias: NDArray[np.float32]) -> list[int]:
    _, packed, scales, _ = matrix.weights
    return [packed.data_ptr(), 0 if scales is None else scales.data_ptr(), bias.ctypes.data]


@functools.cache
def _zeros_for(outputs: int) -> torch.Tensor:
    return torch.zeros(outputs)


def padded_value_size(size: int) -> int:
    return -(-size // PAGE_TOKENS) * PAGE_TOKENS


class KernelPages:
    def __init__(self, shape: AttentionShape, count: int) -> None:
        self._window = shape.window
        self._keys = _zeros(count, shape.kv_heads, shape.key_size, PAGE_TOKENS)
        self._values = _zeros(count, shape.kv_heads, PAGE_TOKENS, padded_value_size(shape.value_size))

    def attend(
        self,
        batch: Batch,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        cap: float,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        native(attention.encode_store, self._keys, key, value, self._values, *batch.pages(self._window))
        out = torch.empty((1, query.shape[2], query.shape[1], value.shape[3]), dtype=torch.float32)
        options = (sinks, self._window, scale, cap)
        return native(
            attention.encode_attend, out, query, self._keys, self._values, *options, *batch.pages(self._window)
        )


def _zeros(*shape: int) -> torch.Tensor:
    return reserve(4 * torch.Size(shape).numel()).view(torch.float32).view(shape)


class CpuBackend:
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self) -> None:
        self._slabs = Slabs()

    def matrix(self, outputs: int, inputs: int, form: Form, take: Take | None = None) -> PackedMatrix:
        return PackedMatrix(outputs, inputs, form, take or self._slabs.take)

    def routed(self, experts: Sequence[Matrix]) -> _PackedExperts | None:
        packed = [each for each in experts if isinstance(each, PackedMatrix)]
        return _PackedExperts(packed) if len(packed) == len(experts) else None

    def pages(self, shape: AttentionShape, count: int) -> KernelPages:
        return KernelPages(shape, count)

    def recorder(self) -> Recorder:
        return functools.partial(Replay, runner=Programs())
