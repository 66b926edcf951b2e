"""How the kernels keep a matrix: in panels of COLUMNS outputs, each a line of weights for every input.

A quantised matrix has a second array of panels, with a line of scale words for every group of inputs.
Integers have their own order within a panel, which is in `levels`.
"""

from typing import Any

import torch
from llvmlite import ir

from tensorherd.worker.engine.kernels import vectors as v
from tensorherd.worker.engine.kernels.vectors import F32, I8, I16, I32, I64

LANES = 16 if v.WIDE else 8
COLUMNS = 2 * LANES
FORMATS = ("bfloat16", "float16", "float32", "float8", "int8", "int4", "int16")
FLOAT32, QUANTISED, INT8, INT4, INT16 = map(FORMATS.index, ("float32", "float8", "int8", "int4", "int16"))
LINE_BYTES = tuple(COLUMNS * bits // 8 for bits in (16, 16, 32, 8, 8, 4, 16))
"""For each input."""
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


def pack(weight: torch.Tensor, panels: torch.Tensor, form: str) -> None:
    """Copy `weight` [outputs, inputs] into `panels` [ceil(outputs / COLUMNS), inputs, line]."""
    if short := -len(weight) % COLUMNS:
        weight = torch.cat([weight, weight.new_zeros(short, weight.shape[1])])
    low, high = weight.unflatten(0, (-1, 2, LANES)).permute(1, 0, 3, 2)
    if form == "bfloat16":  # Two share a word, so that a shift and a mask widen two vectors.
        panels[..., 0::2], panels[..., 1::2] = low, high
    else:
        panels[..., :LANES], panels[..., LANES:] = low, high


def unpack(panels: torch.Tensor, outputs: torch.Tensor, form: str) -> torch.Tensor:
    """The rows that `pack` was given: [...] to [..., inputs]."""
    panel, lane, half = outputs // COLUMNS, outputs % LANES, outputs % COLUMNS // LANES
    return panels[panel, :, 2 * lane + half if form == "bfloat16" else lane + LANES * half]


def load(builder: Any, element: Any, address: Any, offset: Any, count: int) -> list[Any]:
    first = v.pointer(builder, address, ir.VectorType(element, LANES), offset)
    return [builder.load(builder.gep(first, [I64(at)]), align=1) for at in range(count)]


def masked(builder: Any, words: Any, mask: int) -> Any:
    return builder.and_(words, WORDS([mask] * LANES))


def emit_scales(builder: Any, scales: Any, group: Any) -> list[Any]:
    """For each half of a panel of float8, the factor of one group."""
    words = load(builder, I32, scales, builder.mul(group, I64(4 * COLUMNS)), 2)
    return [builder.fmul(builder.bitcast(masked(builder, each, -256), FLOATS), FLOATS([256] * LANES)) for each in words]


def emit_line(builder: Any, form: str, panel: Any, index: Any, scales: list[Any]) -> list[Any]:
    """One input's weights, as two vectors of floats."""
    offset, halves = builder.mul(index, I64(LINE_BYTES[FORMATS.index(form)])), ir.VectorType(ir.HalfType(), LANES)
    if form == "float32":
        return load(builder, F32, panel, offset, 2)
    if form == "float16":
        return [builder.fpext(builder.bitcast(each, halves), FLOATS) for each in load(builder, I16, panel, offset, 2)]
    if form == "bfloat16":
        [words] = load(builder, I32, panel, offset, 1)
        widened = (builder.shl(words, WORDS([16] * LANES)), masked(builder, words, -65536))
        return [builder.bitcast(each, FLOATS) for each in widened]
    # With its sign moved up by one, a float8 is the half of a 256th of its value.
    shorts = ir.VectorType(I16, LANES)
    moved = [
        builder.shl(builder.sext(each, shorts), shorts([7] * LANES)) for each in load(builder, I8, panel, offset, 2)
    ]
    small = [builder.bitcast(builder.and_(each, shorts([~0x4000] * LANES)), halves) for each in moved]
    return [builder.fmul(builder.fpext(each, FLOATS), scale) for each, scale in zip(small, scales, strict=True)]
