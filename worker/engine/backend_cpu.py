"""float32 on a CPU, through our own kernels. Weights keep the width that the checkpoint gave them."""

import functools

import torch

from tensorherd.specs import PAGE_TOKENS
from tensorherd.worker.engine.backend import AttentionShape, Take
from tensorherd.worker.engine.batch import Batch
from tensorherd.worker.engine.kernels import attention, matmul, panels
from tensorherd.worker.engine.kernels.panels import COLUMNS
from tensorherd.worker.engine.memory import Slabs, reserve
from tensorherd.worker.engine.quantising import Form, Quantised
from tensorherd.worker.engine.tape import native, opaque

_EVERY_ROW = torch.tensor([2**62])


def packed_dtype(stored: str) -> str:
    return stored if stored in panels.FORMATS else "float32"


class PackedMatrix:
    def __init__(self, outputs: int, inputs: int, form: Form, take: Take) -> None:
        self._outputs, self._inputs, self._form = outputs, inputs, Form(packed_dtype(form.name), form.group)
        count, name = -(-outputs // COLUMNS), self._form.name
        dtype = torch.uint8 if form.group else getattr(torch, name)
        self._panels = take((count, inputs, panels.LINE_BYTES[panels.FORMATS.index(name)] // dtype.itemsize), dtype)
        self._scales = take((count, -(-inputs // form.group), COLUMNS), torch.int32) if form.group else None
        self._no_bias = _zeros_for(count * COLUMNS)

    def fill(self, first: int, rows: torch.Tensor | Quantised) -> None:
        values = rows.levels if isinstance(rows, Quantised) else rows
        own = slice(first // COLUMNS, -(-(first + len(values)) // COLUMNS))
        panels.pack(values, self._panels[own], self._form.name)
        if isinstance(rows, Quantised) and self._scales is not None:
            panels.pack(rows.scales, self._scales[own], "int32")

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, live: torch.Tensor | None = None) -> torch.Tensor:
        if x.dtype != torch.float32 or x.shape[-1] != self._inputs:
            raise ValueError(f"expected float32 rows of {self._inputs}, not {x.dtype} {list(x.shape)}")
        if bias is not None and len(bias) < len(self._no_bias):
            bias = torch.cat([bias, self._no_bias[len(bias) :]])
        out = torch.empty((*x.shape[:-1], self._outputs), dtype=torch.float32)
        operands = (self._no_bias if bias is None else bias, _EVERY_ROW if live is None else live)
        weights = (self._form.name, self._panels, self._scales, self._form.group)
        return native(matmul.encode, out, x.contiguous(), *operands, *weights)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return opaque(self._gather, torch.empty((*indices.shape, self._inputs), dtype=torch.float32), indices)

    def _gather(self, out: torch.Tensor, indices: torch.Tensor) -> None:
        rows = panels.unpack(self._panels, indices, self._form.name)
        if self._scales is not None:
            rows = Quantised(self._form, rows, panels.unpack(self._scales, indices, "int32")).widened()
        out.copy_(rows)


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
    device, dtype, records = torch.device("cpu"), torch.float32, True

    def __init__(self) -> None:
        self._slabs = Slabs()

    def matrix(self, outputs: int, inputs: int, form: Form, take: Take | None = None) -> PackedMatrix:
        return PackedMatrix(outputs, inputs, form, take or self._slabs.take)

    def pages(self, shape: AttentionShape, count: int) -> KernelPages:
        return KernelPages(shape, count)
