"""float32 on a CPU, through our own kernels. Weights keep the width that the checkpoint gave them."""

import torch

from tensorherd.specs import PAGE_TOKENS
from tensorherd.worker.engine.backend import AttentionShape
from tensorherd.worker.engine.batch import Batch
from tensorherd.worker.engine.kernels import attention, matmul
from tensorherd.worker.engine.memory import Slabs, reserve
from tensorherd.worker.engine.tape import native, opaque

_EVERY_ROW = torch.tensor([2**62])


def packed_dtype(stored: torch.dtype) -> torch.dtype:
    return stored if stored in matmul.FORMATS else torch.float32


class PackedMatrix:
    def __init__(self, weight: torch.Tensor, slabs: Slabs) -> None:
        weight = weight.to(packed_dtype(weight.dtype))
        self._outputs, self._inputs = weight.shape
        self._panels = slabs.take((-(-self._outputs // matmul.COLUMNS), self._inputs, matmul.COLUMNS), weight.dtype)
        self._order = matmul.column_order(weight.dtype)
        self._no_bias = torch.zeros(len(self._panels) * matmul.COLUMNS)
        matmul.pack(weight, self._panels)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, live: torch.Tensor | None = None) -> torch.Tensor:
        if x.dtype != torch.float32 or x.shape[-1] != self._inputs:
            raise ValueError(f"expected float32 rows of {self._inputs}, not {x.dtype} {list(x.shape)}")
        if bias is not None and len(bias) < len(self._no_bias):
            bias = torch.cat([bias, self._no_bias[len(bias) :]])
        out = torch.empty((*x.shape[:-1], self._outputs), dtype=torch.float32)
        operands = (self._no_bias if bias is None else bias, _EVERY_ROW if live is None else live)
        return native(matmul.encode, out, x.contiguous(), self._panels, *operands)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return opaque(self._gather, torch.empty((*indices.shape, self._inputs), dtype=torch.float32), indices)

    def _gather(self, out: torch.Tensor, indices: torch.Tensor) -> None:
        out.copy_(self._panels[indices // matmul.COLUMNS, :, self._order[indices % matmul.COLUMNS]])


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
        native(attention.encode_store, self._keys, key, value, self._values, *batch.pages)
        out = torch.empty((1, query.shape[2], query.shape[1], value.shape[3]), dtype=torch.float32)
        options = (sinks, self._window, scale, cap)
        return native(attention.encode_attend, out, query, self._keys, self._values, *options, *batch.pages)


def _zeros(*shape: int) -> torch.Tensor:
    return reserve(4 * torch.Size(shape).numel()).view(torch.float32).view(shape)


class CpuBackend:
    device, dtype, records = torch.device("cpu"), torch.float32, True

    def __init__(self) -> None:
        self._slabs = Slabs()

    def matrix(self, weight: torch.Tensor) -> PackedMatrix:
        return PackedMatrix(weight, self._slabs)

    def pages(self, shape: AttentionShape, count: int) -> KernelPages:
        return KernelPages(shape, count)
