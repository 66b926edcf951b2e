"""Replaces patterns on a tape with kernels. It matches the arithmetic, so it knows no model's name.

A pattern takes a result, asks the flow what made it, and returns a kernel with its operands. The first in `_PATTERNS`
that matches wins, so the longer ones come first.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorherd.worker.engine.kernels.elementwise import Operator
from tensorherd.worker.engine.recording.tape import Buffer, Kind, Operation, View
from tensorherd.worker.engine.recording.trees import leaves

aten = torch.ops.aten


@dataclass(frozen=True)
class Kernels:
    """A device's own. They compute in float32, and read and write that or `dtype`."""

    norm: Callable[..., Any]
    rotate: Callable[..., Any]
    combine: Callable[..., Any]
    dtype: torch.dtype


class _NoMatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


class _Flow:
    """Who made each value. Only buffers that are written once count, so a fused kernel may read its inputs later."""

    def __init__(self, operations: Sequence[Operation], kernels: Kernels) -> None:
        self.kernels, self.dtypes = kernels, {torch.float32, kernels.dtype}
        self._makers = {each.results[0]: each for each in operations if each.kind is Kind.TORCH}

    def operands(self, value: Any, function: Any, **options: Any) -> tuple[Any, ...]:
        """The arguments of the call to `function` that made `value`. Casts between the kernels' dtypes are skipped."""
        maker = self._maker(self.uncast(value))
        if maker is None or maker.function is not function or maker.kwargs != options:
            raise _NoMatch
        return tuple(map(self.uncast, maker.args))

    def _maker(self, value: Any) -> Operation | None:
        maker = self._makers.get(value) if isinstance(value, View) else None
        plain = maker and all(view.buffer.writes <= 1 and view.dtype in self.dtypes for view in maker.views)
        return maker if plain else None

    def uncast(self, value: Any) -> Any:
        while (maker := self._maker(value)) and maker.function is aten._to_copy.default and maker.views[1:]:
            value = maker.args[0]
        return value


def _strides(view: Any) -> list[tuple[int, int]]:
    """Each size with its stride, without the dimensions of size 1, whose strides mean nothing."""
    _require(isinstance(view, View))
    return [(size, stride) for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]


def _require_alike(out: View, *operands: Any) -> None:
    """Fresh results are dense, so an operand with the result's layout can be walked as flat memory."""
    _require(all(_strides(each) == _strides(out) and each.shape == out.shape for each in operands))


def _combined(flow: _Flow, out: View, operator: Operator, *operands: Any) -> tuple[Any, ...]:
    """The halves of a fused gate and its input are not dense, but their rows are evenly apart."""
    for each in operands:
        _require(isinstance(each, View) and each.shape == out.shape and out.shape)
        if each.strides != out.strides:
            for view in (each, out):
                rows = _strides(replace(view, shape=view.shape[:-1], strides=view.strides[:-1]))
                _require(view.strides[-1] == 1 and all(a[1] == math.prod(b) for a, b in itertools.pairwise(rows)))
    return flow.kernels.combine, operator, *operands


def _is_vector(flow: _Flow, value: Any, out: View) -> bool:
    constant = isinstance(value, torch.Tensor) and value.dtype in flow.dtypes
    return constant and value.is_contiguous() and value.shape == out.shape[-1:] and out.strides[-1] == 1


def _layer_norm(flow: _Flow, out: View) -> tuple[Any, ...]:
    x, _, weight, bias, epsilon = flow.operands(out, aten.native_layer_norm.default)
    _require(_is_vector(flow, weight, out) and _is_vector(flow, bias, out))
    _require_alike(out, x)
    return flow.kernels.norm, x, weight, epsilon, bias


def _gelu(flow: _Flow, out: View) -> tuple[Any, ...]:
    (x,) = flow.operands(out, aten.gelu.default, approximate="tanh")
    return _combined(flow, out, Operator.GELU, x, x)


def _spelt_gelu(flow: _Flow, out: View) -> tuple[Any, ...]:
    def scaled(value: Any, function: Any, constant: float) -> Any:
        operand, number = flow.operands(value, function)
        _require(isinstance(number, float) and math.isclose(number, constant))
        return operand

    half, raised = flow.operands(out, aten.mul.Tensor)
    x = scaled(half, aten.mul.Tensor, 0.5)
    (inner,) = flow.operands(scaled(raised, aten.add.Tensor, 1), aten.tanh.default)
    same, term = flow.operands(scaled(inner, aten.mul.Tensor, math.sqrt(2 / math.pi)), aten.add.Tensor)
    cubed = scaled(scaled(term, aten.mul.Tensor, 0.044715), aten.pow.Tensor_Scalar, 3)
    _require(all(isinstance(each, View) and each == x for each in (x, same, cubed)))
    return _combined(flow, out, Operator.GELU, x, x)


def _rms_norm(flow: _Flow, out: View) -> tuple[Any, ...]:
    weight, normed = sorted(flow.operands(out, aten.mul.Tensor), key=lambda each: isinstance(each, View))
    x, scale = flow.operands(normed, aten.mul.Tensor)
    variance, epsilon = flow.operands(flow.operands(scale, aten.rsqrt.default)[0], aten.add.Tensor)
    squares, *reduction = flow.operands(variance, aten.mean.dim)
    _require(isinstance(x, View) and flow.operands(squares, aten.pow.Tensor_Scalar) == (x, 2))
    _require(reduction == [[-1], True] and isinstance(epsilon, float))
    _require(_is_vector(flow, weight, out))
    _require_alike(out, x)
    return flow.kernels.norm, x, weight, epsilon


def _rotate(flow: _Flow, out: View) -> tuple[Any, ...]:
    straight, crossed = flow.operands(out, aten.add.Tensor)
    (x, cos), (swapped, sin) = flow.operands(straight, aten.mul.Tensor), flow.operands(crossed, aten.mul.Tensor)
    halves, *axis = flow.operands(swapped, aten.cat.default)
    _require(len(halves) == 2 and axis == [-1] and len(out.shape) == 4 and out.shape[0] == 1 and out.shape[3] % 2 == 0)
    for view in (out, x, cos, sin):
        _require(isinstance(view, View) and view.strides[-1:] == (1,) and view.shape[-1] == out.shape[-1])
    front, half = halves[1], x.shape[-1] // 2
    _require(isinstance(front, View) and front.shape == (*x.shape[:-1], half))
    _require(flow.uncast(replace(front, shape=x.shape)) == x)
    _require(flow.operands(halves[0], aten.neg.default) == (replace(front, offset=front.offset + half),))
    return flow.kernels.rotate, x, cos, sin


def _gated_silu(flow: _Flow, out: View) -> tuple[Any, ...]:
    activated, x = flow.operands(out, aten.mul.Tensor)
    (gate,) = flow.operands(activated, aten.silu.default)
    return _combined(flow, out, Operator.GATED_SILU, gate, x)


def _add(flow: _Flow, out: View) -> tuple[Any, ...]:
    return _combined(flow, out, Operator.ADD, *flow.operands(out, aten.add.Tensor))


def _multiply(flow: _Flow, out: View) -> tuple[Any, ...]:
    return _combined(flow, out, Operator.MULTIPLY, *flow.operands(out, aten.mul.Tensor))


_PATTERNS = (_rms_norm, _layer_norm, _rotate, _gated_silu, _gelu, _spelt_gelu, _add, _multiply)


def _fused(flow: _Flow, operation: Operation) -> Operation:
    for pattern in _PATTERNS if operation.kind is Kind.TORCH else ():
        try:
            kernel, *operands = pattern(flow, operation.results[0])
        except _NoMatch:
            continue
        return Operation(Kind.NATIVE, kernel, (operation.results[0], *operands), operation.results)
    return operation


def optimise(operations: Sequence[Operation], result: Any, kernels: Kernels) -> list[Operation]:
    """Fuse what matches, then drop what nothing reads."""
    flow, kept = _Flow(operations, kernels), []
    needed: set[Buffer] = {view.buffer for view in leaves(View, result)}
    for operation in reversed(operations):
        # Without a result, a kernel writes to the KV cache; opaque code may keep state too.
        lasting = operation.kind is Kind.OPAQUE or not operation.results
        if lasting or any(view.buffer in needed for view in operation.results):
            kept.append(_fused(flow, operation))
            needed.update(view.buffer for view in kept[-1].views)
    return kept[::-1]
