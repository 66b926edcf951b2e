"""Causal attention over a paged cache, for any head shape, with a window, a soft cap and sinks.

Keys are [pages, kv heads, key size, PAGE] and values [pages, kv heads, PAGE, value size rounded up to PAGE], so both
products are sums of a scalar times a vector of PAGE floats.
"""

from collections.abc import Callable
from typing import Any

import numba
import torch
from numba.core import cgutils

from tensorherd.sizes import PAGE_TOKENS as PAGE
from tensorherd.worker.engine.kernels import vectors as v
from tensorherd.worker.engine.kernels.panels import FLOATS, LANES
from tensorherd.worker.engine.kernels.vectors import F32, I64, Instruction, Opcode, f32, floats, integers, kernel

ROWS = 8 if v.WIDE else 3
"""Queries that share one pass over the keys. Each takes two vectors of PAGE floats."""
TILES = 8
"""Tiles that take their turns at a page while it is in the first-level cache."""
BLOCK = ROWS * TILES


def _layout(x: torch.Tensor) -> list[int]:
    """Of [1, heads, tokens, size]."""
    return [x.data_ptr(), x.stride(1), x.stride(2), x.stride(3), x.shape[3]]


def _pages(keys: torch.Tensor, values: torch.Tensor, table: torch.Tensor, *batch: torch.Tensor) -> list[int]:
    addresses = [tensor.data_ptr() for tensor in (keys, values, table, *batch)]
    return [*addresses, table.shape[1], keys.shape[1], values.shape[3]]


def encode_store(
    keys: torch.Tensor, key: torch.Tensor, value: torch.Tensor, values: torch.Tensor, *batch: torch.Tensor
) -> Instruction:
    """`batch` is the page table [segments, pages], each token's segment and position, and the count of live tokens."""
    return [Opcode.STORE_KV, *_pages(keys, values, *batch), *_layout(key), *_layout(value)]


def encode_attend(
    out: torch.Tensor,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sinks: torch.Tensor | None,
    window: int,
    scale: float,
    cap: float,
    *batch: torch.Tensor,
) -> Instruction:
    """query [1, heads, tokens, size] with any strides; out [1, tokens, heads, value size]. 0 is no window or cap."""
    options = [0 if sinks is None else sinks.data_ptr(), window, v.float_field(scale), v.float_field(cap)]
    return [Opcode.ATTEND, *_pages(keys, values, *batch), *_layout(query), out.data_ptr(), *out.shape[1:], *options]


def scratch_floats(instruction: Any) -> int:
    """What one thread needs for the queries, the scores and the sums of a block."""
    return int(BLOCK * (instruction[14] + (instruction[7] + 2) * PAGE + instruction[9] + 2 * PAGE))


@kernel
def store_kv(instruction: Any, part: int, parts: int) -> None:
    keys, values, table = floats(instruction[1]), floats(instruction[2]), integers(instruction[3])
    segments, positions = integers(instruction[4]), integers(instruction[5])
    table_width, heads, padded_size = instruction[7], instruction[8], instruction[9]
    for head in v.share(heads, part, parts):
        for token in range(integers(instruction[6])[0]):
            offset = positions[token] % PAGE
            block = table[segments[token] * table_width + positions[token] // PAGE] * heads + head
            key, size = (
                floats(instruction[10] + 4 * (head * instruction[11] + token * instruction[12])),
                instruction[14],
            )
            for at in range(size):
                keys[(block * size + at) * PAGE + offset] = key[at * instruction[13]]
            value = floats(instruction[15] + 4 * (head * instruction[16] + token * instruction[17]))
            for at in range(instruction[19]):
                values[(block * PAGE + offset) * padded_size + at] = value[at * instruction[18]]


def _emit_products(builder: Any, rows: Any, *arguments: Any) -> None:
    """out[row, :2 PAGE] (+)= sum over k of scalars[row, k] * (first[k], second[k]). Strides are in bytes."""
    out, out_stride, add, scalars, scalars_stride, first, second, stride, count, next_first, next_second = arguments
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for height in range(1, ROWS + 1):
        switch.add_case(I64(height), block := builder.append_basic_block())
        builder.position_at_end(block)
        starts = [builder.add(out, builder.mul(out_stride, I64(row))) for row in range(height)]
        offsets = range(0, 8 * PAGE, 4 * LANES)
        places = [[v.pointer(builder, start, FLOATS, at) for at in offsets] for start in starts]
        totals = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in row] for row in places]
        pairs = [pair for row in zip(places, totals, strict=True) for pair in zip(*row, strict=True)]
        with builder.if_then(builder.icmp_signed("!=", add, I64(0))):
            for place, total in pairs:
                builder.store(builder.load(place, align=4), total)
        with cgutils.for_range(builder, count) as loop:
            offset = builder.mul(loop.index, stride)
            for start in (next_first, next_second):
                v.prefetch(builder, start, offset)
            # With the scalars held and one vector loaded at a time, 16 registers are just enough.
            lines = (builder.add(scalars, builder.mul(scalars_stride, I64(row))) for row in range(height))
            own = (builder.load(v.pointer(builder, line, F32, builder.mul(loop.index, I64(4)))) for line in lines)
            spreads = [v.splat(builder, each, LANES) for each in own]
            for number, at in enumerate(offsets):
                start = builder.add((first, second)[at // (4 * PAGE)], I64(at % (4 * PAGE)))
                column = builder.load(v.pointer(builder, start, FLOATS, offset), align=4)
                for spread, row_totals in zip(spreads, totals, strict=True):
                    v.accumulate(builder, row_totals[number], spread, column)
        for place, total in pairs:
            builder.store(builder.load(total), place, align=4)
        builder.branch(done)
    builder.position_at_end(done)


_products: Callable[..., None] = v.primitive(numba.void, *[numba.int64] * 12)(_emit_products)


@kernel
def _soft_cap(scores: Any, count: int, cap: Any) -> None:
    for at in range(count):
        x = scores[at] / cap
        square, decay = x * x, v.exp_negative(f32(-2) * abs(x))
        far = (f32(1) - decay) / (f32(1) + decay)
        # Near zero that quotient cancels, and the series is exact.
        near = x * (f32(1) + square * (f32(-1 / 3) + square * (f32(2 / 15) + square * f32(-17 / 315))))
        scores[at] = cap * (near if square < f32(0.04) else far if x > 0 else -far)


@kernel
def _softmax(scores: Any, count: int, has_sink: bool, sink: Any) -> None:
    top = sink if has_sink else scores[0]
    for at in range(count):
        top = v.larger((top, scores[at]))
    total = f32(0)
    for at in range(count):
        weight = v.exp_negative(scores[at] - top)
        scores[at] = weight
        total += weight
    scale = f32(1) / (total + v.exp_negative(sink - top) if has_sink else total)
    for at in range(count):
        scores[at] *= scale


@kernel
def _attend_block(instruction: Any, kv_head: int, first_query: int, rows: int, scratch: int) -> None:
    """Queries are numbered token by token within one KV head's group, and these `rows` belong to one segment."""
    table_width, kv_heads, padded_size, size = instruction[7], instruction[8], instruction[9], instruction[14]
    heads, value_size, sinks, window = instruction[17], instruction[18], instruction[19], instruction[20]
    scale, cap, group = v.read_float(instruction[21]), v.read_float(instruction[22]), heads // kv_heads
    positions = integers(instruction[5])
    pages = integers(instruction[3] + 8 * table_width * integers(instruction[4])[first_query // group])
    end = positions[(first_query + rows - 1) // group] + 1
    first_page = max(positions[first_query // group] + 1 - window, 0) // PAGE if window else 0
    last_page, base = (end - 1) // PAGE, first_page * PAGE
    scores_stride, sums_stride = 4 * (last_page - first_page + 2) * PAGE, 4 * (padded_size + PAGE)
    queries, sums = scratch, scratch + 4 * BLOCK * size
    scores = sums + BLOCK * sums_stride

    for row in range(rows):
        token, member = divmod(first_query + row, group)
        query = floats(instruction[10] + 4 * ((kv_head * group + member) * instruction[11] + token * instruction[12]))
        for at in range(size):
            floats(queries)[row * size + at] = query[at * instruction[13]] * scale

    key_bytes, value_bytes = 4 * size * PAGE, 4 * PAGE * padded_size
    keys, values = instruction[1] + kv_head * key_bytes, instruction[2] + kv_head * value_bytes
    key_bytes, value_bytes = key_bytes * kv_heads, value_bytes * kv_heads
    for page in range(first_page, last_page + 1, 2):
        first, second = keys + pages[page] * key_bytes, keys + pages[min(page + 1, last_page)] * key_bytes
        # What comes next is prefetched: more keys, then the first values.
        ahead, step = (keys, key_bytes) if page + 2 <= last_page else (values, value_bytes)
        following = page + 2 if page + 2 <= last_page else first_page
        third, fourth = ahead + pages[following] * step, ahead + pages[min(following + 1, last_page)] * step
        for row in range(0, rows, ROWS):
            to, own = scores + row * scores_stride + 4 * (page * PAGE - base), queries + 4 * row * size
            operands = (own, 4 * size, first, second, 4 * PAGE, size, third, fourth)
            _products((min(rows - row, ROWS), to, scores_stride, 0 * rows) + operands)  # noqa: RUF005

    for row in range(rows):
        token, member = divmod(first_query + row, group)
        stop = positions[token] + 1 - base
        start = max(stop - window, 0) if window else 0
        line = scores + row * scores_stride
        if cap:
            _soft_cap(floats(line + 4 * start), stop - start, cap)
        sink = floats(sinks)[kv_head * group + member] if sinks else f32(0)
        _softmax(floats(line + 4 * start), stop - start, sinks != 0, sink)
        for at in range(start):
            floats(line)[at] = 0
        for at in range(stop, end - base):
            floats(line)[at] = 0

    for page in range(first_page, last_page + 1):
        weights, count, add = scores + 4 * (page * PAGE - base), min(end - page * PAGE, PAGE), page - first_page
        for at in range(0, 4 * padded_size, 8 * PAGE):
            gap = 4 * PAGE if at + 4 * PAGE < 4 * padded_size else 0
            here = values + pages[page] * value_bytes + at
            then = values + pages[min(page + 2, last_page)] * value_bytes + at
            for row in range(0, rows, ROWS):
                own, to = weights + row * scores_stride, sums + row * sums_stride + at
                operands = (own, scores_stride, here, here + gap, 4 * padded_size, count, then, then + gap)
                _products((min(rows - row, ROWS), to, sums_stride, add) + operands)  # noqa: RUF005

    for row in range(rows):
        token, member = divmod(first_query + row, group)
        out = floats(instruction[15] + 4 * (token * heads + kv_head * group + member) * value_size)
        for at in range(value_size):
            out[at] = floats(sums + row * sums_stride)[at]


@kernel
def attend(instruction: Any, part: int, parts: int, scratch: int) -> None:
    segments, live, kv_heads = integers(instruction[4]), integers(instruction[6])[0], instruction[8]
    padded, heads, value_size = instruction[16], instruction[17], instruction[18]
    group, start, turn = heads // kv_heads, 0, 0
    while start < live:
        stop = start + 1
        while stop < live and segments[stop] == segments[start]:
            stop += 1
        queries = (stop - start) * group
        for kv_head in range(kv_heads):
            for first in range(0, queries, BLOCK):
                if turn % parts == part:
                    _attend_block(instruction, kv_head, start * group + first, min(queries - first, BLOCK), scratch)
                turn += 1
        start = stop
    padding = floats(instruction[15] + 4 * live * heads * value_size)
    for at in v.share((padded - live) * heads * value_size, part, parts):
        padding[at] = 0
