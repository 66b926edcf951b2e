"""The small operations between the matrix products. In torch, each would cost more to call than to compute."""

import enum
from typing import Any

import numpy as np
import torch

from tensorherd.worker.engine.kernels import vectors as v
from tensorherd.worker.engine.kernels.vectors import Instruction, Opcode, f32, floats, kernel


class Operator(enum.IntEnum):
    ADD = 0
    MULTIPLY = 1
    GATED_SILU = 2
    """silu(left) * right"""
    GELU = 3
    """Of left, in the approximation by tanh."""


def encode_norm(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, epsilon: float, bias: torch.Tensor | None = None
) -> Instruction:
    """By the root mean square, or with a bias a layer norm. x and out are dense and alike, with a last stride of 1."""
    addresses, size = [tensor.data_ptr() for tensor in (out, x, weight)], x.shape[-1]
    return [
        Opcode.NORM,
        *addresses,
        x.numel() // size,
        size,
        v.float_field(epsilon),
        0 if bias is None else bias.data_ptr(),
    ]


@kernel
def norm(instruction: Any, part: int, parts: int) -> None:
    weight, size = floats(instruction[3]), instruction[5]
    for row in v.share(instruction[4], part, parts):
        out, x = floats(instruction[1] + 4 * row * size), floats(instruction[2] + 4 * row * size)
        mean = total = f32(0)
        for at in range(size if instruction[7] else 0):
            mean += x[at]
        mean /= f32(size)
        for at in range(size):
            total += (x[at] - mean) * (x[at] - mean)
        scale = f32(1) / np.sqrt(total / f32(size) + v.read_float(instruction[6]))
        for at in range(size):
            out[at] = (x[at] - mean) * scale * weight[at]
        for at in range(size if instruction[7] else 0):
            out[at] += floats(instruction[7])[at]


def encode_rotate(out: torch.Tensor, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Instruction:
    """All broadcast to [1, heads, tokens, size], and their last stride is 1."""
    tensors = [tensor.expand(out.shape) for tensor in (out, x, cos, sin)]
    fields = [field for tensor in tensors for field in (tensor.data_ptr(), 4 * tensor.stride(1), 4 * tensor.stride(2))]
    return [Opcode.ROTATE, *fields, *out.shape[1:]]


@kernel
def _row(instruction: Any, field: int, head: int, token: int) -> Any:
    return floats(instruction[field] + head * instruction[field + 1] + token * instruction[field + 2])


@kernel
def rotate(instruction: Any, part: int, parts: int) -> None:
    heads, half = instruction[13], instruction[15] // 2
    for row in v.share(heads * instruction[14], part, parts):
        token, head = divmod(row, heads)
        out, x = _row(instruction, 1, head, token), _row(instruction, 4, head, token)
        cos, sin = _row(instruction, 7, head, token), _row(instruction, 10, head, token)
        for at in range(half):
            out[at] = x[at] * cos[at] - x[at + half] * sin[at]
        for at in range(half, 2 * half):
            out[at] = x[at] * cos[at] + x[at - half] * sin[at]


def row_gaps(out: torch.Tensor, *operands: torch.Tensor) -> list[int]:
    """An operand has the dense layout of `out`, or, if that is contiguous, rows that are evenly apart."""
    size = out.shape[-1]
    return [size if each.stride() == out.stride() else each.view(-1, size).stride(0) for each in operands]


def encode_combine(out: torch.Tensor, operator: Operator, left: torch.Tensor, right: torch.Tensor) -> Instruction:
    addresses, size = [each.data_ptr() for each in (out, left, right)], out.shape[-1]
    return [Opcode.COMBINE, *addresses, out.numel() // size, size, operator, *row_gaps(out, left, right)]


@kernel
def _gated(x: Any, gate: Any) -> Any:
    """x * sigmoid(gate)"""
    decay = v.exp_negative(-abs(gate))
    return (x if gate >= 0 else x * decay) / (f32(1) + decay)


@kernel
def combine(instruction: Any, part: int, parts: int) -> None:
    size, operator = instruction[5], instruction[6]
    for row in v.share(instruction[4], part, parts):
        out = floats(instruction[1] + 4 * row * size)
        left, right = (
            floats(instruction[2] + 4 * row * instruction[7]),
            floats(instruction[3] + 4 * row * instruction[8]),
        )
        if operator == Operator.ADD:
            for at in range(size):
                out[at] = left[at] + right[at]
        elif operator == Operator.MULTIPLY:
            for at in range(size):
                out[at] = left[at] * right[at]
        elif operator == Operator.GATED_SILU:
            for at in range(size):
                out[at] = _gated(left[at], left[at]) * right[at]
        else:
            for at in range(size):
                x = left[at]
                out[at] = _gated(x, f32(1.5957691216) * (x + f32(0.044715) * x * x * x))
