"""The small operations between the products, which take what the CPU's do. They compute in float32."""

import torch
import triton
import triton.language as tl

from tensorherd.worker.engine.kernels.elementwise import Operator, row_gaps

_COMBINED = 1024


@triton.jit  # type: ignore[untyped-decorator]
def norm_row(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, at = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, BLOCK)
    row, weights = tl.load(x + first + at, at < SIZE, 0.0).to(tl.float32), tl.load(weight + at, at < SIZE)
    if bias is not None:
        row = tl.where(at < SIZE, row - tl.sum(row, 0) / SIZE, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon) * weights
    if bias is not None:
        row += tl.load(bias + at, at < SIZE)
    tl.store(out + first + at, row, at < SIZE)


def norm(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, epsilon: float, bias: torch.Tensor | None = None
) -> None:
    size = x.shape[-1]
    block = triton.next_power_of_2(size)
    norm_row[(x.numel() // size,)](out, x, weight, bias, epsilon, size, block, num_warps=min(-(-block // 256), 16))


@triton.jit  # type: ignore[untyped-decorator]
def _head(tensor: tl.tensor, strides: tl.tensor) -> tl.tensor:
    return tensor + tl.program_id(1) * strides[0] + tl.program_id(0) * strides[1]


@triton.jit  # type: ignore[untyped-decorator]
def rotate_head(tensors: tl.tensor, strides: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at, x = tl.arange(0, BLOCK), _head(tensors[1], strides[1])
    own, other = tl.load(x + at, at < SIZE).to(tl.float32), tl.load(x + (at + SIZE // 2) % SIZE).to(tl.float32)
    cos = tl.load(_head(tensors[2], strides[2]) + at, at < SIZE)
    sin = tl.load(_head(tensors[3], strides[3]) + at, at < SIZE)
    tl.store(_head(tensors[0], strides[0]) + at, own * cos + tl.where(at < SIZE // 2, -other, other) * sin, at < SIZE)


def rotate(out: torch.Tensor, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    (_, heads, tokens, size), tensors = out.shape, (out, x, cos, sin)
    strides = tuple(each.expand(out.shape).stride()[1:3] for each in tensors)
    rotate_head[tokens, heads](tensors, strides, size, triton.next_power_of_2(size), num_warps=1)


@triton.jit  # type: ignore[untyped-decorator]
def combine_part(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    left_gap: tl.tensor,
    right_gap: tl.tensor,
    size: tl.tensor,
    OPERATOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(left + row * left_gap + at, at < size).to(tl.float32)
    y = tl.load(right + row * right_gap + at, at < size).to(tl.float32)
    if OPERATOR == "ADD":
        x += y
    elif OPERATOR == "MULTIPLY":
        x *= y
    elif OPERATOR == "GATED_SILU":
        x *= tl.sigmoid(x) * y
    else:
        tl.static_assert(OPERATOR == "GELU")
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    tl.store(out + row * size + at, x, at < size)


def combine(out: torch.Tensor, operator: Operator, left: torch.Tensor, right: torch.Tensor) -> None:
    size = out.shape[-1]
    grid = (out.numel() // size, triton.cdiv(size, _COMBINED))
    combine_part[grid](out, left, right, *row_gaps(out, left, right), size, operator.name, _COMBINED)
