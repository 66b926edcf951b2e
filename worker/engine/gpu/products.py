"""Products that torch has no single call for: by quantised weights, and by each row's own expert."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tensorherd.worker.engine.formats.quantising import Form

ALIGNMENT = 16
"""Experts' tensors lie a multiple of this many values apart, which lets the kernel load whole vectors."""


@dataclass(frozen=True)
class Weights:
    """As a `TorchMatrix` keeps them."""

    form: Form
    values: torch.Tensor
    scales: torch.Tensor | None


@triton.jit  # type: ignore[untyped-decorator]
def _block_of_weights(
    values: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    FORM: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[outputs, DEPTH], as `Quantised.widened` gives them. Each RUN of inputs has one scale."""
    if FORM == "int4":
        at = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(values + outputs[:, None] * ((INPUTS + 1) // 2) + at, at < (INPUTS + 1) // 2, 0)
        found = tl.interleave(pairs & 15, pairs >> 4)
    else:
        at = start + tl.arange(0, DEPTH)[None, :]
        found = tl.load(values + outputs[:, None] * INPUTS + at, at < INPUTS, 0)
    if scales is not None:
        if FORM == "float8":  # By its bits, since older GPUs lack the type.
            bits = found.to(tl.uint16)
            levels = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:  # The instruction that converts integers is several times slower.
            levels = (found.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        firsts = start + tl.arange(0, DEPTH // RUN)[None, :] * RUN
        words = tl.load(
            scales + outputs[:, None] * ((INPUTS + GROUP - 1) // GROUP) + firsts // GROUP, firsts < INPUTS, 0
        )
        scale = (words & -256).to(tl.float32, bitcast=True)
        addend = (words & 255).to(tl.float32) * (-0.0625 if FORM == "int4" else -1.0) * scale
        runs = tl.reshape(levels, [outputs.shape[0], DEPTH // RUN, RUN])
        found = tl.reshape(runs * scale[:, :, None] + addend[:, :, None], [outputs.shape[0], DEPTH])
    return found


@triton.jit  # type: ignore[untyped-decorator]
def _expert_tile(
    tile: tl.tensor, bounds: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Each expert's rows are cut into tiles. Return this one's expert, its first row, and the end of the expert's."""
    experts = tl.arange(0, BLOCK)
    firsts, ends = tl.load(bounds + experts, experts < EXPERTS, 0), tl.load(bounds + experts + 1, experts < EXPERTS, 0)
    tiles = (ends - firsts + ROWS - 1) // ROWS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    own = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(own * experts, 0), tl.sum(own * (firsts + within * ROWS), 0), tl.sum(own * ends, 0)


@triton.jit(do_not_specialize=["count", "tiles"])  # type: ignore[untyped-decorator]
def multiply_tile(
    out: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    offsets: tl.tensor,
    choices: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    width: tl.tensor,
    INPUTS: tl.constexpr,
    FORM: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    REPEATS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """With `bounds`, `choices` are the rows in the order of their experts; without, they are each row's expert."""
    tile, columns = tl.program_id(0) % tiles, tl.program_id(0) // tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    expert, first, end = 0, tile * ROWS, count
    if bounds is not None:
        expert, first, end = _expert_tile(tile, bounds, EXPERTS, EXPERT_BLOCK, ROWS)
    elif choices is not None:
        expert = tl.load(choices + tile)
    if (first >= end) | (expert < 0) | (expert >= EXPERTS):
        return
    rows = (first + tl.arange(0, ROWS)).to(tl.int64)
    wanted, outputs = rows < end, tl.minimum(columns, width - 1).to(tl.int64)
    if bounds is not None:
        rows = tl.load(choices + rows, wanted, 0)
    if offsets is not None:
        values += tl.load(offsets + 2 * expert) * ALIGN
        if scales is not None:
            scales += tl.load(offsets + 2 * expert + 1) * ALIGN
    summed = tl.zeros([OUTPUTS, DEPTH if ROWS == 1 else ROWS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        weights = _block_of_weights(values, scales, outputs, start, INPUTS, FORM, GROUP, RUN, DEPTH)
        at = start + tl.arange(0, DEPTH)[None, :]
        given = tl.load(x + (rows // REPEATS)[:, None] * INPUTS + at, wanted[:, None] & (at < INPUTS), 0.0)
        if ROWS == 1:
            summed += weights.to(tl.float32) * given.to(tl.float32)
        else:
            summed = tl.dot(weights.to(given.dtype), given.T, summed, input_precision="ieee")
    if ROWS == 1:
        summed = tl.sum(summed, 1, keep_dims=True)
    if biases is not None:
        summed += tl.load(biases + expert * width + outputs)[:, None]
    tl.store(out + rows[None, :] * width + columns[:, None], summed, wanted[None, :] & (columns < width)[:, None])


def _tile(rows: int, x: torch.Tensor) -> tuple[int, int, int, int, int]:
    """For so many rows by one matrix: a program's rows, outputs and inputs at once, and its warps and stages.

    They are the quickest of those tried on an H200, over the matrices of a Llama of 8B parameters in int4 and int8.
    """
    if rows == 1:
        return 1, 2, 1024, 1, 1
    if rows <= 16:
        return 16, 32, 256 // x.itemsize, 2, 4
    return 64 if rows <= 128 else 128, 64, 256 // x.itemsize, 4, 3


def _launch(
    out: torch.Tensor,
    x: torch.Tensor,
    weights: Weights,
    biases: torch.Tensor | None,
    routing: tuple[torch.Tensor | None, ...],
    tile: tuple[int, ...],
) -> None:
    (rows, outputs, depth, warps, stages), (offsets, _, bounds) = tile, routing
    width, inputs, group = out.shape[-1], x.shape[-1], weights.form.group
    count, experts = out.numel() // width, 1 if offsets is None else len(offsets)
    tiles = triton.cdiv(count, rows) + (0 if bounds is None else min(experts, count))
    run = depth if group >= inputs else math.gcd(group, depth)
    operands = (out, x, weights.values, weights.scales, biases, *routing, count, tiles, width)
    shape = (inputs, weights.form.name if group else "", group, run, experts, triton.next_power_of_2(experts))
    constants = (*shape, count // (x.numel() // inputs), ALIGNMENT, rows, outputs, depth)
    multiply_tile[(tiles * triton.cdiv(width, outputs),)](*operands, *constants, num_warps=warps, num_stages=stages)


def multiply(out: torch.Tensor, x: torch.Tensor, weights: Weights, bias: torch.Tensor | None) -> None:
    """out [..., outputs]; x [..., inputs]. Both are contiguous."""
    _launch(out, x, weights, bias, (None, None, None), _tile(x.numel() // x.shape[-1], x))


def multiply_routed(
    out: torch.Tensor,
    x: torch.Tensor,
    first: Weights,
    biases: torch.Tensor | None,
    offsets: torch.Tensor,
    chosen: torch.Tensor,
) -> None:
    """As `Routed`. offsets [experts, 2] lead from the first expert's values and scales to each one's."""
    out.zero_()  # A choice that names no expert adds nothing.
    if len(chosen) == 1:
        _launch(out, x, first, biases, (offsets, chosen, None), _tile(1, x))
        return
    experts, order = chosen.flatten().sort()
    bounds = torch.searchsorted(experts, torch.arange(len(offsets) + 1, device=x.device), out_int32=True)
    _launch(out, x, first, biases, (offsets, order, bounds), _tile(max(chosen.numel() // len(offsets), 2), x))
