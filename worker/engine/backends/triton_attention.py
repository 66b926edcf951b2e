"""Causal attention over a paged cache on a GPU. Nothing in it depends on the host's view of the batch, so a CUDA graph
can hold it. Keys and values are [slots, kv heads, size].
"""

import torch
import triton
import triton.language as tl

from tensorherd.sizes import PAGE_TOKENS

PROGRAMS, MOST_PARTS = 256, 16
"""A small batch is spread over about this many programs, by splitting each token's keys into parts."""


@triton.jit  # type: ignore[untyped-decorator]
def store(
    cache: tl.tensor,
    new: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    value_stride: tl.tensor,
    table: tl.tensor,
    segments: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    token, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    if token < tl.load(live):
        position = tl.load(positions + token)
        slot = tl.load(table + tl.load(segments + token) * width + position // PAGE) * PAGE + position % PAGE
        values = tl.load(new + head * head_stride + token * token_stride + at * value_stride, at < SIZE)
        tl.store(cache + (slot * tl.num_programs(1) + head) * SIZE + at, values, at < SIZE)


@triton.jit  # type: ignore[untyped-decorator]
def attend_part(
    sums: tl.tensor,
    weights: tl.tensor,
    query: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    value_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    segments: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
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
    """One token's heads that share a KV head, over one part of the keys: their means, and the log of their weights."""
    token, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, parts = tl.num_programs(1), tl.num_programs(2)
    rows, key_at, value_at = tl.arange(0, ROWS), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    end = tl.where(token < tl.load(live), tl.load(positions + token) + 1, 0).to(tl.int32)
    first = tl.where(window > 0, tl.maximum(end - window, 0), 0)
    pages, heads = table + tl.load(segments + token) * width, kv_head * GROUP + rows
    places = query + heads[:, None] * head_stride + token * token_stride + key_at[None, :] * value_stride
    queries = tl.load(places, (rows < GROUP)[:, None] & (key_at < KEY_SIZE)[None, :], 0.0).to(keys.dtype.element_ty)
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    summed, start = tl.zeros([ROWS, VALUE_BLOCK], tl.float32), first + part * KEYS
    while start < end:
        at = start + tl.arange(0, KEYS)
        seen = at < end
        lines = (tl.load(pages + at // PAGE, seen, 0) * PAGE + at % PAGE) * kv_heads + kv_head
        wanted = seen[None, :] & (key_at < KEY_SIZE)[:, None]
        own = tl.load(keys + lines[None, :] * KEY_SIZE + key_at[:, None], wanted, 0.0)
        scores = tl.dot(queries, own, input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        kept = seen[:, None] & (value_at < VALUE_SIZE)[None, :]
        found = tl.load(values + lines[:, None] * VALUE_SIZE + value_at[None, :], kept, 0.0)
        summed = summed * fading[:, None] + tl.dot(shares.to(found.dtype), found, input_precision="ieee")
        top, total, start = higher, total * fading + tl.sum(shares, 1), start + parts * KEYS
    total = tl.where(total == 0, 1.0, total)
    out = (token.to(tl.int64) * kv_heads * GROUP + heads) * parts + part
    tl.store(weights + out, top + tl.log(total), rows < GROUP)
    tl.store(sums + out[:, None] * VALUE_BLOCK + value_at[None, :], summed / total[:, None], (rows < GROUP)[:, None])


@triton.jit  # type: ignore[untyped-decorator]
def join_parts(
    out: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    sinks: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    head, parts, at = tl.program_id(1), tl.arange(0, PARTS), tl.arange(0, BLOCK)
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head
    logs = tl.load(weights + row * PARTS + parts)
    top = tl.max(logs, 0)
    shares = tl.exp(logs - top)
    total = tl.sum(shares, 0)
    if sinks is not None:
        total += tl.exp(tl.minimum(tl.load(sinks + head) - top, 80.0))
    means = tl.load(sums + (row * PARTS + parts[:, None]) * BLOCK + at[None, :])
    tl.store(out + row * SIZE + at, tl.sum(means * shares[:, None], 0) / total, at < SIZE)


def _block(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


def attend(
    query: torch.Tensor,
    news: tuple[torch.Tensor, torch.Tensor],
    caches: tuple[torch.Tensor, torch.Tensor],
    batch: tuple[torch.Tensor, ...],
    window: int,
    scale: float,
    cap: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Store the new keys and values, and attend. `batch` is as `Batch.pages` gives it."""
    (_, heads, tokens, key_size), (_, kv_heads, value_size) = query.shape, caches[1].shape
    paging, group = (*batch, batch[0].shape[1]), heads // kv_heads
    for cache, new in zip(caches, news, strict=True):
        size = new.shape[3]
        store[tokens, kv_heads](cache, new, *new.stride()[1:], *paging, size, _block(size), PAGE_TOKENS)
    parts = min(1 << max(PROGRAMS // (tokens * kv_heads), 1).bit_length() - 1, MOST_PARTS)
    blocks = (_block(group), _block(key_size), _block(value_size))
    sums = query.new_empty(tokens, heads, parts, blocks[2], dtype=torch.float32)
    weights, out = sums.new_empty(tokens, heads, parts), caches[1].new_empty(1, tokens, heads, value_size)
    keys = max(min(2**15 // (max(blocks[1:]) * out.itemsize), 64), 16)  # So that they fit in shared memory.
    shape = (cap, group, key_size, value_size, *blocks, keys, PAGE_TOKENS)
    operands = (sums, weights, query, *query.stride()[1:], *caches, *paging, window, scale)
    attend_part[tokens, kv_heads, parts](*operands, *shape)
    join_parts[tokens, heads](out, sums, weights, sinks, value_size, blocks[2], parts)
    return out
