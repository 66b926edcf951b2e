"""How the kernels keep a matrix: in panels of COLUMNS outputs, each a line of weights for every input.

A quantised matrix has a second array of panels, with a line of scale words for every group of inputs.
"""

from typing import Any

import torch
from llvmlite import ir

from tensorherd.worker.engine.kernels import vectors as v
from tensorherd.worker.engine.kernels.vectors import F32, I8, I16, I32, I64

LANES = 16 if v.WIDE else 8
COLUMNS = 2 * LANES
FORMATS = ("bfloat16", "float16", "float32", "int8", "int4", "float8")
FLOAT32, QUANTISED = FORMATS.index("float32"), FORMATS.index("int8")
LINE_BYTES = tuple(COLUMNS * bits // 8 for bits in (16, 16, 32, 8, 4, 8))
FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


def pack(weight: torch.Tensor, panels: torch.Tensor, form: str) -> None:
    """Copy `weight` [outputs, inputs] into `panels` [ceil(outputs / COLUMNS), inputs, line]."""
    if short := -len(weight) % COLUMNS:
        weight = torch.cat([weight, weight.new_zeros(short, weight.shape[1])])
    low, high = weight.unflatten(0, (-1, 2, LANES)).permute(1, 0, 3, 2)
    if form == "int4":
        panels.copy_(low | high << 4)
    elif form == "bfloat16":  # Two share a word, so that a shift and a mask widen two vectors.
        panels[..., 0::2], panels[..., 1::2] = low, high
    else:
        panels[..., :LANES], panels[..., LANES:] = low, high


def unpack(panels: torch.Tensor, outputs: torch.Tensor, form: str) -> torch.Tensor:
    """The rows that `pack` was given: [...] to [..., inputs]."""
    panel, lane, half = outputs // COLUMNS, outputs % LANES, outputs % COLUMNS // LANES
    if form == "int4":
        return panels[panel, :, lane] >> (4 * half[..., None]).byte() & 15
    return panels[panel, :, 2 * lane + half if form == "bfloat16" else lane + LANES * half]


def _load(builder: Any, element: Any, address: Any, offset: Any, count: int) -> list[Any]:
    first = v.pointer(builder, address, ir.VectorType(element, LANES), offset)
    return [builder.load(builder.gep(first, [I64(at)]), align=1) for at in range(count)]


def _masked(builder: Any, words: Any, mask: int) -> Any:
    return builder.and_(words, _WORDS([mask] * LANES))


def emit_scales(builder: Any, form: str, scales: Any, group: Any) -> list[tuple[Any, Any]]:
    """For each half of a panel, the factor and the addend that turn one group's levels into weights."""
    pairs = []
    for half, words in enumerate(_load(builder, I32, scales, builder.mul(group, I64(4 * COLUMNS)), 2)):
        scale = builder.bitcast(_masked(builder, words, -256), FLOATS)
        if form == "float8":
            scale = builder.fmul(scale, FLOATS([256] * LANES))
        sixteenth = builder.fmul(scale, FLOATS([1 / 16] * LANES))
        zero = builder.sitofp(builder.neg(_masked(builder, words, 255)), FLOATS)
        addend = builder.fmul(zero, sixteenth if form == "int4" else scale)
        pairs.append((sixteenth if form == "int4" and half else scale, addend))  # A high nibble is left in its place.
    return pairs


def emit_line(builder: Any, form: str, panel: Any, index: Any, scales: list[tuple[Any, Any]]) -> list[Any]:
    """One input's weights, as two vectors of floats."""
    offset = builder.mul(index, I64(LINE_BYTES[FORMATS.index(form)]))
    if form == "float32":
        return _load(builder, F32, panel, offset, 2)
    if form == "float16":
        halves = ir.VectorType(ir.HalfType(), LANES)
        return [builder.fpext(builder.bitcast(each, halves), FLOATS) for each in _load(builder, I16, panel, offset, 2)]
    if form == "bfloat16":
        [words] = _load(builder, I32, panel, offset, 1)
        widened = (builder.shl(words, _WORDS([16] * LANES)), _masked(builder, words, -65536))
        return [builder.bitcast(each, FLOATS) for each in widened]
    if form == "float8":  # With its sign moved up by one, it is the half of a 256th of its value.
        shorts, halves = ir.VectorType(I16, LANES), ir.VectorType(ir.HalfType(), LANES)
        moved = [
            builder.shl(builder.sext(each, shorts), shorts([7] * LANES))
            for each in _load(builder, I8, panel, offset, 2)
        ]
        small = [
            builder.fpext(builder.bitcast(builder.and_(each, shorts([~0x4000] * LANES)), halves), FLOATS)
            for each in moved
        ]
        return [builder.fmul(each, scale) for each, (scale, _) in zip(small, scales, strict=True)]
    levels = [builder.zext(each, _WORDS) for each in _load(builder, I8, panel, offset, 1 if form == "int4" else 2)]
    if form == "int4":
        levels = [_masked(builder, levels[0], mask) for mask in (15, 240)]
    floats = [builder.sitofp(each, FLOATS) for each in levels]
    return [v.multiply_add(builder, each, *pair) for each, pair in zip(floats, scales, strict=True)]
