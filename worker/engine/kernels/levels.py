"""Products with weights of 8 or 4 bits, in integers, of which a CPU multiplies twice as many at once as of floats.

Inputs go in spans of at most 32, each scaled to fill 16 bits: an error of one part in 65,534 of the span's largest.
A span's sum is exact, so its bits are the same by any route. A line of a panel holds four inputs.
"""

from dataclasses import dataclass
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils

from tensorherd.worker.engine.kernels import vectors as v
from tensorherd.worker.engine.kernels.panels import (
    COLUMNS,
    FLOATS,
    FORMATS,
    INT4,
    LANES,
    LINE_BYTES,
    WORDS,
    load,
    masked,
)
from tensorherd.worker.engine.kernels.vectors import F32, I16, I32, I64, f32, floats, kernel

ROWS = 8 if v.WIDE else 5
"""Rows of a full tile. Each takes two registers."""
_LONGEST_SPAN = 32
_SHORTS = ir.VectorType(I16, 2 * LANES)


@dataclass(frozen=True)
class Layout:
    """Each group of inputs that share a scale is padded to `spans` spans of whole lines."""

    inputs: int
    group: int

    @property
    def spans(self) -> int:
        return -(-self.group // _LONGEST_SPAN)

    @property
    def span(self) -> int:
        return -(-self.group // (4 * self.spans)) * 4

    @property
    def width(self) -> int:
        return -(-self.inputs // self.group) * self.spans * self.span

    def places(self) -> torch.Tensor | slice:
        if self.spans * self.span == self.group:
            return slice(self.inputs)
        inputs = torch.arange(self.inputs)
        return inputs // self.group * (self.spans * self.span) + inputs % self.group

    def pack(self, levels: torch.Tensor, panels: torch.Tensor, form: str) -> None:
        """Copy `levels` [outputs, inputs] into `panels`."""
        padded = levels.new_zeros(len(panels) * COLUMNS, self.width)
        padded[: len(levels), self.places()] = levels
        parts = padded.view(len(panels), 2, LANES, -1, 2, 2)  # Panel, half, lane, line, pair, input.
        if form == "int4":
            panels.view(len(panels), -1, LANES, 2, 2).copy_((parts[:, 0] | parts[:, 1] << 4).permute(0, 2, 1, 4, 3))
        else:
            panels.view(len(panels), -1, 2, LANES, 2, 2).copy_(parts.permute(0, 3, 4, 2, 5, 1))

    def unpack(self, panels: torch.Tensor, outputs: torch.Tensor, form: str) -> torch.Tensor:
        """The rows that `pack` was given: [...] to [..., inputs]."""
        panel, lane, half = outputs // COLUMNS, outputs % LANES, outputs % COLUMNS // LANES
        if form == "int4":
            both = panels.view(len(panels), -1, LANES, 2, 2)[panel, :, lane].mT.flatten(-3)
            return (both >> (4 * half[..., None]).byte() & 15)[..., self.places()]
        return panels.view(len(panels), -1, LANES, 2, 2)[panel, :, lane, :, half].flatten(-2)[..., self.places()]


def _emit_rounding(builder: Any, to: Any, x: Any, count: Any, unit: Any) -> None:
    """`count` floats, a multiple of four, to as many shorts and their scale. A NaN makes the scale NaN."""

    def convert(size: int, repeats: Any) -> None:
        kind, bits = ir.VectorType(F32, size), ir.VectorType(I32, size)
        top = cgutils.alloca_once_value(builder, I32(v.float_field(1e-30)))
        with cgutils.for_range(builder, repeats) as loop:
            words = builder.load(v.pointer(builder, x, bits, builder.mul(loop.index, I64(4 * size))), align=4)
            sizes = builder.and_(words, bits([2**31 - 1] * size))
            largest = v.call(builder, f"llvm.vector.reduce.smax.v{size}i32", I32, sizes)
            builder.store(v.call(builder, "llvm.smax.i32", I32, largest, builder.load(top)), top)
        largest = builder.bitcast(builder.load(top), F32)
        factor = v.splat(builder, builder.fdiv(F32(32767), largest), size)
        with cgutils.for_range(builder, repeats) as loop:
            values = builder.load(v.pointer(builder, x, kind, builder.mul(loop.index, I64(4 * size))), align=4)
            # Adding this leaves the nearest integer in the lowest bits.
            rounded = builder.bitcast(v.multiply_add(builder, values, factor, kind([1.5 * 2**23] * size)), bits)
            shorts = builder.trunc(rounded, ir.VectorType(I16, size))
            builder.store(shorts, v.pointer(builder, to, shorts.type, builder.mul(loop.index, I64(2 * size))), align=2)
        scale = builder.fmul(largest, unit)
        builder.store(scale, v.pointer(builder, to, F32, builder.mul(count, I64(2))), align=4)

    with builder.if_else(builder.icmp_signed("==", count, I64(_LONGEST_SPAN))) as (whole, short):
        with whole:
            convert(_LONGEST_SPAN, I64(1))
        with short:
            convert(4, builder.sdiv(count, I64(4)))


_round_span = v.primitive(numba.void, *[numba.int64] * 3, numba.float32)(_emit_rounding)


@kernel
def round_rows(to: int, x: int, rows: int, layout: Any, form: int, spare: int) -> None:
    """Each span becomes its shorts, then its scale. `spare` has room for one span of floats."""
    inputs, group, spans, span = layout
    unit = f32(1 / 32767 / 16) if form == INT4 else f32(1 / 32767)
    for row in range(rows):
        for first in range(0, inputs, group):
            for start in range(first, first + spans * span, span):
                source, left = x + 4 * (row * inputs + start), min(first + group, inputs) - start
                if left < span:
                    for at in range(span):
                        floats(spare)[at] = floats(source)[at] if at < left else f32(0)
                _round_span((to, source if left >= span else spare, span, unit))
                to += 2 * span + 4


def _emit_line(builder: Any, form: str, panel: Any, line: Any, zeros: list[Any]) -> Any:
    """Yields, for each pair of inputs, each half's levels less their zeros. At 4 bits they count in sixteenths."""

    def each(value: int) -> Any:
        return _SHORTS([value] * 2 * LANES)

    offset = builder.mul(line, I64(4 * LINE_BYTES[FORMATS.index(form)]))
    count = {"int4": 1, "int8": 2, "int16": 4}[form]
    stored = (builder.bitcast(words, _SHORTS) for words in load(builder, I32, panel, offset, count))
    both = next(stored) if form == "int4" else None
    for pair in range(2):
        if form == "int16":
            yield [next(stored), next(stored)]
            continue
        if form == "int8":
            levels = [builder.and_(both := next(stored), each(255)), builder.lshr(both, each(8))]
        else:
            moved = (
                (builder.lshr(both, each(4)), builder.lshr(both, each(8)))
                if pair
                else (builder.shl(both, each(4)), both)
            )
            levels = [builder.and_(shorts, each(240)) for shorts in moved]
        yield [builder.sub(*operands) for operands in zip(levels, zeros, strict=True)]


def _pair_products(builder: Any, left: Any, right: Any) -> Any:
    if v.X86:
        return v.call(builder, f"llvm.x86.{'avx512.pmaddw.d.512' if v.WIDE else 'avx2.pmadd.wd'}", WORDS, left, right)
    wide = builder.mul(*(builder.sext(each, ir.VectorType(I32, 2 * LANES)) for each in (left, right)))
    return builder.add(*(builder.shuffle_vector(wide, wide, WORDS(list(range(at, 2 * LANES, 2)))) for at in range(2)))


def emit_tile(builder: Any, form: str, rows: int, arguments: Any) -> None:
    """With no rows, it widens the panel to int16."""
    out, out_stride, x, x_stride, bias, width, weights, scales, spans, span, ahead, pace = arguments
    lines, outs = (
        builder.sdiv(span, I64(4)),
        [builder.add(out, builder.mul(out_stride, I64(row))) for row in range(rows)],
    )
    totals = [[v.pointer(builder, start, FLOATS, 4 * LANES * half) for half in range(2)] for start in outs]
    for row_totals in totals:
        for start, total in zip(load(builder, F32, bias, 0, 2), row_totals, strict=True):
            builder.store(start, total, align=4)
    with cgutils.for_range(builder, builder.sdiv(width, builder.mul(spans, span))) as group:
        place = builder.mul(group.index, I64(4 * COLUMNS))
        v.prefetch(builder, scales, builder.add(place, I64(1024)))
        zeros = [masked(builder, words, 255) for words in load(builder, I32, scales, place, 2)]
        zeros = [builder.bitcast(builder.or_(each, builder.shl(each, WORDS([16] * LANES))), _SHORTS) for each in zeros]
        with cgutils.for_range(builder, spans) as part:
            number = builder.add(builder.mul(group.index, spans), part.index)
            first = builder.add(x, builder.mul(number, builder.add(builder.mul(span, I64(2)), I64(4))))
            x_rows = [builder.add(first, builder.mul(x_stride, I64(row))) for row in range(rows)]
            sums = [[cgutils.alloca_once_value(builder, WORDS(None)) for _ in range(2)] for _ in x_rows]
            with cgutils.for_range(builder, lines) as inner:
                line = builder.add(builder.mul(number, lines), inner.index)
                for at in range(0, 4 * LINE_BYTES[FORMATS.index(form)] if form != "int16" else 1, 64):
                    v.prefetch(builder, weights, builder.add(builder.add(ahead, I64(at)), builder.mul(line, pace)))
                for pair, columns in enumerate(_emit_line(builder, form, weights, line, zeros)):
                    for half, column in enumerate(columns if not rows else ()):
                        offset = builder.add(builder.mul(line, I64(8 * COLUMNS)), I64(4 * LANES * (2 * pair + half)))
                        builder.store(column, v.pointer(builder, out, _SHORTS, offset), align=4)
                    offset = builder.add(builder.mul(inner.index, I64(8)), I64(4 * pair))
                    for x_row, row_sums in zip(x_rows, sums, strict=True):
                        both = v.splat(builder, builder.load(v.pointer(builder, x_row, I32, offset), align=4), LANES)
                        for column, total in zip(columns, row_sums, strict=True):
                            products = _pair_products(builder, builder.bitcast(both, _SHORTS), column)
                            builder.store(builder.add(builder.load(total), products), total)
            factors = [
                builder.bitcast(masked(builder, each, -256), FLOATS) for each in load(builder, I32, scales, place, 2)
            ]
            for x_row, row_sums, row_totals in zip(x_rows, sums, totals, strict=True):
                own = builder.load(v.pointer(builder, x_row, F32, builder.mul(span, I64(2))), align=4)
                for factor, exact, total in zip(factors, row_sums, row_totals, strict=True):
                    scaled = builder.fmul(builder.sitofp(builder.load(exact), FLOATS), factor)
                    summed = v.multiply_add(builder, scaled, v.splat(builder, own, LANES), builder.load(total, align=4))
                    builder.store(summed, total, align=4)
