"""Causal attention over a paged cache. Keys and values are [slots, kv heads, size]."""

import torch
import triton
import triton.language as tl

from tensorherd.sizes import PAGE_TOKENS

PROGRAMS, MOST_PARTS = 256, 16
"""A small batch is spread over about this many programs, by splitting each token's keys into parts."""
DECODING_TOKENS = 64
"""A larger step is taken to be mostly prompts, whose neighbouring tokens read their keys together."""


@triton.jit  # type: ignore[untyped-decorator]
def _keep(
    cache: tl.tensor, line: tl.tensor, new: tl.tensor, strides: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.arange(0, BLOCK)
    values = tl.load(new + tl.program_id(1) * strides[0] + tl.program_id(0) * strides[1] + at * strides[2], at < SIZE)
    tl.store(cache + line * SIZE + at, values, at < SIZE)


@triton.jit  # type: ignore[untyped-decorator]
def store_token(
    keys: tl.tensor,
    values: tl.tensor,
    key: tl.tensor,
    key_strides: tl.tensor,
    value: tl.tensor,
    value_strides: tl.tensor,
    table: tl.tensor,
    segments: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    position, segment = tl.load(positions + token), tl.load(segments + token)
    if token < tl.load(live):
        slot = tl.load(table + segment * width + position // PAGE) * PAGE + position % PAGE
        line = slot * tl.num_programs(1) + tl.program_id(1)
        _keep(keys, line, key, key_strides, KEY_SIZE, BLOCK)
        _keep(values, line, value, value_strides, VALUE_SIZE, BLOCK)


@triton.jit  # type: ignore[untyped-decorator]
def attend_part(
    means: tl.tensor,
    weights: tl.tensor,
    query: tl.tensor,
    strides: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    table: tl.tensor,
    segments: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """The heads that share a KV head, over one part of the keys: their means, and the log of their weights.

    A token's program also serves the next tokens of its sequence, as many as fit in its rows.
    """
    token, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, parts = tl.num_programs(1), tl.num_programs(2)
    count, position, segment = tl.load(live), tl.load(positions + token).to(tl.int32), tl.load(segments + token)
    if (position % (ROWS // GROUP) > 0) & (tl.load(segments + token - 1, token > 0, -1) == segment):
        return
    rows, key_at, value_at = tl.arange(0, ROWS), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    later, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    near = (later < ROWS // GROUP - position % (ROWS // GROUP)) & (token + later < count)
    served = tl.load(segments + token + later, near, -1) == segment
    ends = tl.where(served, position + later + 1, 0)
    first, end = tl.maximum(position + 1 - WINDOW, 0) if WINDOW else 0, tl.max(ends, 0)
    places = query + heads[:, None] * strides[0] + (token + later[:, None]) * strides[1] + key_at[None, :] * strides[2]
    queries = tl.load(places, served[:, None] & (key_at < KEY_SIZE)[None, :], 0.0).to(keys.dtype.element_ty)
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        top, total = tl.where(part == 0, tl.load(sinks + heads), top), tl.where(part == 0, 1.0, total)
    summed = tl.zeros([ROWS, VALUE_BLOCK], tl.float32)
    for start in range(first + part * KEYS, end, parts * KEYS):
        at = start + tl.arange(0, KEYS)
        held = at < end
        lines = (tl.load(table + segment * width + at // PAGE, held, 0) * PAGE + at % PAGE) * kv_heads + kv_head
        wanted = held[None, :] & (key_at < KEY_SIZE)[:, None]
        own = tl.load(keys + lines[None, :] * KEY_SIZE + key_at[:, None], wanted, 0.0)
        scores = tl.dot(queries, own, input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        seen = at[None, :] < ends[:, None]
        if WINDOW:
            seen &= at[None, :] >= ends[:, None] - WINDOW
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        kept = held[:, None] & (value_at < VALUE_SIZE)[None, :]
        found = tl.load(values + lines[:, None] * VALUE_SIZE + value_at[None, :], kept, 0.0)
        summed = tl.dot(shares.to(found.dtype), found, summed * fading[:, None], input_precision="ieee")
        top, total = higher, total * fading + tl.sum(shares, 1)
    total, written = tl.where(total == 0, 1.0, total), served | (later == 0)  # Padding gets zeros.
    out = ((token + later).to(tl.int64) * kv_heads * GROUP + heads) * parts + part
    if weights is not None:
        tl.store(weights + out, top + tl.log(total), written)
    inside = written[:, None] & (value_at < VALUE_SIZE)[None, :]
    tl.store(means + out[:, None] * VALUE_SIZE + value_at[None, :], summed / total[:, None], inside)


@triton.jit  # type: ignore[untyped-decorator]
def join_parts(
    out: tl.tensor, means: tl.tensor, weights: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr
) -> None:
    row, parts, at = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, BLOCK)
    logs = tl.load(weights + row * PARTS + parts)
    shares = tl.exp(logs - tl.max(logs, 0))
    found = tl.load(means + (row * PARTS + parts[:, None]) * SIZE + at[None, :], (at < SIZE)[None, :], 0.0)
    tl.store(out + row * SIZE + at, tl.sum(found * shares[:, None], 0) / tl.sum(shares, 0), at < SIZE)


def _block(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


def store(
    keys: torch.Tensor, values: torch.Tensor, key: torch.Tensor, value: torch.Tensor, batch: tuple[torch.Tensor, ...]
) -> None:
    """key and value are [1, kv heads, tokens, size], and `batch` is as `Batch.pages` gives it."""
    news, sizes = (key, key.stride()[1:], value, value.stride()[1:]), (key.shape[3], value.shape[3])
    paging = (*batch, batch[0].shape[1])
    store_token[key.shape[2], key.shape[1]](keys, values, *news, *paging, *sizes, _block(max(sizes)), PAGE_TOKENS)


def attend(
    out: torch.Tensor,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    batch: tuple[torch.Tensor, ...],
    window: int,
    scale: float,
    cap: float,
    sinks: torch.Tensor | None,
) -> None:
    """out [1, tokens, heads, size]; query [1, heads, tokens, size]"""
    (_, heads, tokens, key_size), (_, kv_heads, value_size) = query.shape, values.shape
    group, blocks = heads // kv_heads, (_block(key_size), _block(value_size))
    fitting = max(min(2**14 // (max(blocks) * out.itemsize), 64), 16)  # Keys or queries, in shared memory.
    rows = max(_block(group), fitting if tokens > DECODING_TOKENS else 0)
    working = kv_heads * (-(-tokens // (rows // group)) if tokens > DECODING_TOKENS else tokens)
    parts = min(1 << max(PROGRAMS // working, 1).bit_length() - 1, MOST_PARTS)
    means = out.new_empty(tokens, heads, parts, value_size, dtype=torch.float32) if parts > 1 else out
    weights = means.new_empty(tokens, heads, parts) if parts > 1 else None
    operands = (means, weights, query, query.stride()[1:], keys, values, sinks, *batch, batch[0].shape[1], scale)
    shape = (window, cap, group, key_size, value_size, rows, *blocks, fitting, PAGE_TOKENS)
    attend_part[tokens, kv_heads, parts](*operands, *shape, num_stages=2)
    if parts > 1:
        join_parts[(tokens * heads,)](out, means, weights, value_size, blocks[1], parts)
