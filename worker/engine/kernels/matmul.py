"""out = x @ W.T + bias, with W packed once into panels and widened exactly as it is read.

A panel holds COLUMNS output columns, as [inputs, COLUMNS]. Each output is one chain of multiply-adds in input order,
so a row's result does not depend on the rest of the batch or on the number of threads.
"""

from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils

from tensorherd.worker.engine.kernels import vectors as v
from tensorherd.worker.engine.kernels.vectors import F32, I16, I32, I64, Instruction, Opcode, floats, integers, kernel

LANES = 16 if v.WIDE else 8
COLUMNS = 2 * LANES
ROWS = 8 if v.WIDE else 6
"""Rows of a full tile. Each takes two registers."""
BLOCK_BYTES = 2**19
"""Of x for each sweep over the weights, so that it stays in the second-level cache."""
FORMATS = (torch.bfloat16, torch.float16, torch.float32)
_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


def column_order(dtype: torch.dtype) -> torch.Tensor:
    """Where each column of a panel is stored. Two bfloat16 share a word, so a shift and a mask widen two vectors."""
    columns = torch.arange(COLUMNS)
    return columns % LANES * 2 + columns // LANES if dtype == torch.bfloat16 else columns


def pack(weight: torch.Tensor, panels: torch.Tensor) -> None:
    """Copy `weight` [outputs, inputs] into `panels` [ceil(outputs / COLUMNS), inputs, COLUMNS], which are zeros."""
    whole, inputs = len(weight) // COLUMNS, weight.shape[1]
    halves = weight[: whole * COLUMNS].unflatten(0, (whole, 2, LANES))
    if weight.dtype == torch.bfloat16:
        for half in range(2):
            panels[:whole, :, half::2] = halves[:, half].transpose(1, 2)
    else:
        panels[:whole].view(whole, inputs, 2, LANES).copy_(halves.permute(0, 3, 1, 2))
    if len(rest := weight[whole * COLUMNS :]):
        panels[whole, :, column_order(weight.dtype)[: len(rest)]] = rest.T


def encode(
    out: torch.Tensor, x: torch.Tensor, panels: torch.Tensor, bias: torch.Tensor, live: torch.Tensor
) -> Instruction:
    """x [..., inputs] and out [..., outputs] are contiguous. Rows from `live[0]` on are padding, and come out zero."""
    inputs, outputs = x.shape[-1], out.shape[-1]
    addresses = [tensor.data_ptr() for tensor in (out, x, panels, bias, live)]
    return [Opcode.MATMUL, *addresses, x.numel() // inputs, inputs, outputs, FORMATS.index(panels.dtype)]


def _widen_half(builder: Any, halves: Any) -> Any:
    return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)


def _load_columns(builder: Any, dtype: torch.dtype, panel: Any, offset: Any) -> list[Any]:
    if dtype == torch.bfloat16:
        words = builder.load(v.pointer(builder, panel, _WORDS, offset), align=4)
        low, high = builder.shl(words, _WORDS([16] * LANES)), builder.and_(words, _WORDS([-65536] * LANES))
        return [builder.bitcast(low, _FLOATS), builder.bitcast(high, _FLOATS)]
    stored = _FLOATS if dtype == torch.float32 else ir.VectorType(I16, LANES)
    first = v.pointer(builder, panel, stored, offset)
    loaded = [builder.load(builder.gep(first, [I64(half)]), align=2) for half in range(2)]
    return loaded if dtype == torch.float32 else [_widen_half(builder, half) for half in loaded]


def _emit_tile(builder: Any, dtype: torch.dtype, rows: int, panels: int, arguments: Any) -> None:
    out, out_stride, x, inputs, weights, bias, ahead, pace = arguments
    line = COLUMNS * dtype.itemsize
    starts = [builder.add(weights, builder.mul(inputs, I64(line * panel))) for panel in range(panels)]
    x_rows = [builder.add(x, builder.mul(inputs, I64(4 * row))) for row in range(rows)]
    biases = [builder.load(v.pointer(builder, bias, _FLOATS, 4 * LANES * at), align=4) for at in range(2 * panels)]
    totals = [[cgutils.alloca_once_value(builder, start) for start in biases] for _ in x_rows]
    with cgutils.for_range(builder, inputs) as loop:
        columns = []
        for start in starts:
            for part in range(0, line, 64):
                v.prefetch(builder, start, builder.add(builder.add(ahead, I64(part)), builder.mul(loop.index, pace)))
            columns += _load_columns(builder, dtype, start, builder.mul(loop.index, I64(line)))
        for x_row, row_totals in zip(x_rows, totals, strict=True):
            value = builder.load(v.pointer(builder, x_row, F32, builder.mul(loop.index, I64(4))))
            spread = v.splat(builder, value, LANES)
            for column, total in zip(columns, row_totals, strict=True):
                v.accumulate(builder, total, spread, column)
    for row, row_totals in enumerate(totals):
        start = builder.add(out, builder.mul(out_stride, I64(row)))
        for at, total in enumerate(row_totals):
            builder.store(builder.load(total), v.pointer(builder, start, _FLOATS, 4 * LANES * at), align=4)


_SHAPES = [(rows, 1) for rows in range(1, ROWS + 1)] + [(1, 4), (2, 2)]
"""Rows by panels. With few rows, several panels at once keep enough multiply-adds in flight."""


def _emit_tiles(builder: Any, form: Any, rows: Any, panels: Any, *arguments: Any) -> None:
    done = builder.append_basic_block()
    key = builder.add(builder.add(builder.mul(form, I64(256)), builder.mul(rows, I64(16))), panels)
    switch = builder.switch(key, done)
    for number, dtype in enumerate(FORMATS):
        for shape in _SHAPES:
            switch.add_case(I64(number * 256 + shape[0] * 16 + shape[1]), block := builder.append_basic_block())
            builder.position_at_end(block)
            _emit_tile(builder, dtype, *shape, arguments)
            builder.branch(done)
    builder.position_at_end(done)


_tile: Callable[..., None] = v.primitive(numba.void, *[numba.int64] * 11)(_emit_tiles)


@kernel
def matmul(instruction: Any, part: int, parts: int, scratch: int) -> None:
    out, x, weights, bias = instruction[1], instruction[2], instruction[3], instruction[4]
    padded, inputs, outputs, form = instruction[6], instruction[7], instruction[8], instruction[9]
    live = min(integers(instruction[5])[0], padded)
    line = COLUMNS * (4 if form == 2 else 2)
    panel_bytes, count, whole = inputs * line, -(-outputs // COLUMNS), outputs // COLUMNS
    first, end = count * part // parts, count * (part + 1) // parts
    group = 4 if live == 1 else 2 if live == 2 else 1
    blocks = -(-live // max(BLOCK_BYTES // (4 * inputs), 4 * ROWS))
    for block in range(blocks):
        top, bottom = live * block // blocks, live * (block + 1) // blocks
        tiles = -(-(bottom - top) // ROWS)
        panel = first
        while panel < end:
            panels = group if panel + group <= min(end, whole) else 1
            row = top
            for tile in range(tiles):
                rows = (bottom - row) // (tiles - tile)
                # Each tile prefetches its share of the next panel, so that memory and arithmetic overlap.
                ahead = panel_bytes + panel_bytes * tile // tiles if tiles > 1 else 2048
                target = out + 4 * (row * outputs + panel * COLUMNS)
                to, stride = (target, 4 * outputs) if panel < whole else (scratch, 4 * COLUMNS)
                operands = (x + 4 * row * inputs, inputs, weights + panel * panel_bytes, bias + 4 * panel * COLUMNS)
                _tile((form, rows, panels, to, stride) + operands + (ahead, -(-line // tiles)))  # noqa: RUF005
                if panel == whole:
                    for at in range(rows):
                        for column in range(outputs - whole * COLUMNS):
                            floats(target)[at * outputs + column] = floats(scratch)[at * COLUMNS + column]
                row += rows
            panel += panels
    padding = floats(out + 4 * live * outputs)
    for at in v.share((padded - live) * outputs, part, parts):
        padding[at] = 0
