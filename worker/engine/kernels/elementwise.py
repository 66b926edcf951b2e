"""The small operations between the matrix products. In torch, each would cost more to call than to compute."""

from typing import Any

import numpy as np
import torch

from tensorherd.worker.engine.kernels import vectors as v
from tensorherd.worker.engine.kernels.vectors import Instruction, Opcode, f32, floats, kernel


def encode_rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> Instruction:
    """x and out are dense with the same strides, the last of which is 1."""
    addresses, size = [tensor.data_ptr() for tensor in (out, x, weight)], x.shape[-1]
    return [Opcode.RMS_NORM, *addresses, x.numel() // size, size, v.float_field(epsilon)]


@kernel
def rms_norm(instruction: Any, part: int, parts: int) -> None:
    weight, size = floats(instruction[3]), instruction[5]
    for row in v.share(instruction[4], part, parts):
        out, x = floats(instruction[1] + 4 * row * size), floats(instruction[2] + 4 * row * size)
        total = f32(0)
        for at in range(size):
            total += x[at] * x[at]
        scale = f32(1) / np.sqrt(total / f32(size) + v.read_float(instruction[6]))
        for at in range(size):
            out[at] = x[at] * scale * weight[at]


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


def encode_add(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> Instruction:
    """All are contiguous and of one shape."""
    return [Opcode.ADD, out.data_ptr(), left.data_ptr(), right.data_ptr(), out.numel()]


@kernel
def add(instruction: Any, part: int, parts: int) -> None:
    out, left, right = floats(instruction[1]), floats(instruction[2]), floats(instruction[3])
    for at in v.share(instruction[4], part, parts):
        out[at] = left[at] + right[at]


def encode_gated_silu(out: torch.Tensor, gate: torch.Tensor, x: torch.Tensor) -> Instruction:
    """silu(gate) * x. All are contiguous and of one shape."""
    return [Opcode.GATED_SILU, out.data_ptr(), gate.data_ptr(), x.data_ptr(), out.numel()]


@kernel
def gated_silu(instruction: Any, part: int, parts: int) -> None:
    out, gate, x = floats(instruction[1]), floats(instruction[2]), floats(instruction[3])
    for at in v.share(instruction[4], part, parts):
        value = gate[at]
        decay = v.exp_negative(-abs(value))
        out[at] = (value if value >= 0 else value * decay) / (f32(1) + decay) * x[at]
