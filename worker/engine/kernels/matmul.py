"""out = x @ W.T + bias, with W packed once into panels and widened exactly as it is read.

Each output is one chain of sums in input order, so a row's result does not depend on the rest of the batch or
on the number of threads.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numba
import torch
from numba.core import cgutils

from tensorherd.worker.engine.kernels import levels
from tensorherd.worker.engine.kernels import vectors as v
from tensorherd.worker.engine.kernels.panels import (
    COLUMNS,
    FLOAT32,
    FLOATS,
    FORMATS,
    INT8,
    INT16,
    LANES,
    LINE_BYTES,
    QUANTISED,
    emit_line,
    emit_scales,
)
from tensorherd.worker.engine.kernels.vectors import F32, I64, Instruction, Opcode, floats, integers, kernel

ROWS = 8 if v.WIDE else 6
"""Rows of a full tile. Each takes two registers."""
FUSED_ROWS = 8 if v.WIDE else 4
"""With more rows than this, a quantised panel is widened once, into scratch memory."""
ABREAST = 6
"""Panels that one row reads side by side. A core draws more from memory through several streams than through one."""
BLOCK_BYTES = 2**19
"""Of x for each sweep over the weights, so that it stays in the second-level cache."""


def encode(
    out: torch.Tensor,
    x: torch.Tensor,
    bias: torch.Tensor,
    live: torch.Tensor,
    form: str,
    panels: torch.Tensor,
    scales: torch.Tensor | None = None,
    group: int = 0,
) -> Instruction:
    """x [..., inputs] and out [..., outputs] are contiguous. Rows from `live[0]` on are padding, and come out zero."""
    inputs, outputs = x.shape[-1], out.shape[-1]
    addresses = [tensor.data_ptr() for tensor in (out, x, panels, bias, live)]
    layout = levels.Layout(inputs, group or inputs)
    scaling = [0 if scales is None else scales.data_ptr(), layout.group, panels.shape[1], layout.spans, layout.span]
    return [Opcode.MATMUL, *addresses, x.numel() // inputs, inputs, outputs, FORMATS.index(form), *scaling]


def scratch_floats(instruction: Instruction) -> int:
    """What one thread needs for the last panel's outputs, for a widened panel, and for a block of rounded inputs."""
    rows, inputs, form, width = instruction[6], instruction[7], instruction[9], instruction[12]
    rounded = min(rows, _block_rows.py_func(inputs)) * width * (form >= INT8)  # type: ignore[attr-defined]
    return int(COLUMNS * (ROWS + 1 + width * (form >= QUANTISED)) + rounded)


@kernel
def _block_rows(inputs: int) -> int:
    return max(BLOCK_BYTES // (4 * inputs), 4 * ROWS)


@contextlib.contextmanager
def _each_line(builder: Any, form: str, panels: int, matrix: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Emits a loop over the inputs, and yields its index with the weights of the panels side by side."""
    inputs, weights, scales, group, _, ahead, pace = matrix
    line = LINE_BYTES[FORMATS.index(form)]
    starts = [builder.add(weights, builder.mul(inputs, I64(line * panel))) for panel in range(panels)]
    with contextlib.ExitStack() as loops:
        first, end, factors = I64(0), inputs, [list[Any]()] * panels
        if FORMATS.index(form) >= QUANTISED:
            groups = builder.sdiv(builder.add(inputs, builder.sub(group, I64(1))), group)
            number = loops.enter_context(cgutils.for_range(builder, groups)).index
            first = builder.mul(number, group)
            end = builder.add(first, group)
            end = builder.select(builder.icmp_signed("<", end, inputs), end, inputs)
            lines = [builder.add(number, builder.mul(groups, I64(panel))) for panel in range(panels)]
            factors = [emit_scales(builder, scales, each) for each in lines]
        index, columns = loops.enter_context(cgutils.for_range(builder, end, first)).index, []
        for start, own in zip(starts, factors, strict=True):
            for part in range(0, line, 64):
                v.prefetch(builder, start, builder.add(builder.add(ahead, I64(part)), builder.mul(index, pace)))
            columns += emit_line(builder, form, start, index, own)
        yield index, columns


def _emit_tile(builder: Any, form: str, rows: int, panels: int, arguments: Any) -> None:
    out, out_stride, x, x_stride, bias, *matrix = arguments
    if not rows:
        with _each_line(builder, form, 1, matrix) as (index, columns):
            _store(builder, builder.add(out, builder.mul(index, I64(4 * COLUMNS))), columns)
        return
    x_rows = [builder.add(x, builder.mul(x_stride, I64(row))) for row in range(rows)]
    biases = [builder.load(v.pointer(builder, bias, FLOATS, 4 * LANES * at), align=4) for at in range(2 * panels)]
    totals = [[cgutils.alloca_once_value(builder, start) for start in biases] for _ in x_rows]
    with _each_line(builder, form, panels, matrix) as (index, columns):
        for x_row, row_totals in zip(x_rows, totals, strict=True):
            spread = v.splat(builder, builder.load(v.pointer(builder, x_row, F32, builder.mul(index, I64(4)))), LANES)
            for column, total in zip(columns, row_totals, strict=True):
                v.accumulate(builder, total, spread, column)
    for row, row_totals in enumerate(totals):
        _store(builder, builder.add(out, builder.mul(out_stride, I64(row))), list(map(builder.load, row_totals)))


def _store(builder: Any, address: Any, vectors: list[Any]) -> None:
    for at, vector in enumerate(vectors):
        builder.store(vector, v.pointer(builder, address, FLOATS, 4 * LANES * at), align=4)


def _shapes(form: int) -> list[tuple[int, int]]:
    """Rows by panels. With few rows, several panels keep enough multiply-adds in flight. No rows only widens."""
    if form == INT16:
        return [(rows, 1) for rows in range(1, levels.ROWS + 1)]
    if form >= QUANTISED:
        return [(rows, 1) for rows in range(FUSED_ROWS + 1)] + [(1, 2)] * (form < INT8)
    return [(rows, 1) for rows in range(1, ROWS + 1)] + [
        (rows, panels) for rows in range(1, ABREAST) for panels in range(2, ABREAST // rows + 1)
    ]


def _emit_tiles(builder: Any, form: Any, rows: Any, panels: Any, *arguments: Any) -> None:
    done = builder.append_basic_block()
    key = builder.add(builder.add(builder.mul(form, I64(256)), builder.mul(rows, I64(16))), panels)
    switch = builder.switch(key, done)
    for number, name in enumerate(FORMATS):
        for shape in _shapes(number):
            switch.add_case(I64(number * 256 + shape[0] * 16 + shape[1]), block := builder.append_basic_block())
            builder.position_at_end(block)
            if number >= INT8:
                levels.emit_tile(builder, name, shape[0], arguments)
            else:
                _emit_tile(builder, name, *shape, arguments)
            builder.branch(done)
    builder.position_at_end(done)


_any_tile: Callable[..., None] = v.primitive(numba.void, *[numba.int64] * 15)(_emit_tiles)


@kernel
def _tile(arguments: Any) -> None:
    """A function of its own, so that the tiles are compiled once."""
    _any_tile(arguments)


@kernel
def matmul(instruction: Any, part: int, parts: int, scratch: int) -> None:
    out, bias, padded, inputs, outputs = instruction[1], instruction[4], instruction[6], instruction[7], instruction[8]
    stored, group, width, spans, span = (
        instruction[9],
        instruction[11],
        instruction[12],
        instruction[13],
        instruction[14],
    )
    live, zero, integer = min(integers(instruction[5])[0], padded), 0 * inputs, stored >= INT8
    line, widened = LINE_BYTES[stored], (scratch + 4 * (ROWS + 1) * COLUMNS) // 64 * 64
    panel_bytes, count, whole = width * line, -(-outputs // COLUMNS), outputs // COLUMNS
    first, end = count * part // parts, count * (part + 1) // parts
    widens, height = stored >= QUANTISED and live > FUSED_ROWS, levels.ROWS if integer else ROWS
    abreast = 1 if integer else 1 + (live == 1) if stored == QUANTISED else max(ABREAST // max(live, 1), 1)
    each, step = spans if integer else group, 4 * line if integer else line
    blocks = -(-live // _block_rows(inputs)) if first < end else 0
    for block in range(blocks):
        top, bottom = live * block // blocks, live * (block + 1) // blocks
        x, x_stride = instruction[2] + 4 * top * inputs, 4 * inputs
        if integer:
            rounded = widened + 4 * COLUMNS * width
            levels.round_rows(rounded, x, bottom - top, (inputs, group, spans, span), stored, scratch)
            x, x_stride = rounded, width // span * (2 * span + 4)
        tiles = -(-(bottom - top) // height)
        panel = first
        while panel < end:
            left = max(min(end, whole) - panel, 1)
            panels = -(-left // -(-left // abreast))
            form, source, row = stored, instruction[3] + panel * panel_bytes, top
            weights, scales = source, instruction[10] + 4 * COLUMNS * panel * -(-inputs // group)
            if widens:
                matrix = (width, source, scales, each, span, zero + 2048, step)
                _tile((form, zero, panels, widened, zero, zero, zero, zero) + matrix)  # noqa: RUF005
                form, weights = (INT16 if integer else FLOAT32) + zero, widened
            for tile in range(tiles):
                rows = (bottom - row) // (tiles - tile)
                # Each tile prefetches its share of the next panel, so that memory and arithmetic overlap.
                ahead = panel_bytes + panel_bytes * tile // tiles if tiles > 1 or widens else 2048 // panels
                target = out + 4 * (row * outputs + panel * COLUMNS)
                to, stride = (target, 4 * outputs) if panel < whole else (scratch, 4 * COLUMNS)
                matrix = (width, weights, scales, each, span, ahead + source - weights, -(-step // tiles))
                own, biases = x + (row - top) * x_stride, bias + 4 * panel * COLUMNS
                _tile((form, rows, panels, to, stride, own, x_stride, biases) + matrix)  # noqa: RUF005
                if panel == whole:
                    for at in range(rows):
                        for column in range(outputs - whole * COLUMNS):
                            floats(target)[at * outputs + column] = floats(scratch)[at * COLUMNS + column]
                row += rows
            panel += panels
    padding = floats(out + 4 * live * outputs)
    for at in v.share((padded - live) * outputs, part, parts):
        padding[at] = 0
