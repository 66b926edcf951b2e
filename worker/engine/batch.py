"""The flat batch of one step, in buffers that keep their place from step to step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tensorherd.specs import PAGE_TOKENS, window_pages
from tensorherd.v1.shard_pb2 import Segment, Step


@dataclass(frozen=True)
class Limits:
    """The most that a stage is asked to hold."""

    step_tokens: int
    max_batch: int
    max_context: int
    kv_tokens: int
    window: int = 0
    """The longest sliding window."""
    rope_switch: int = 0
    """The length beyond which a sequence's cache must be computed again."""

    @property
    def pages(self) -> int:
        return -(-self.kv_tokens // PAGE_TOKENS)

    @functools.cached_property
    def windowed(self) -> tuple[int, int]:
        """The pages of a sequence's ring, and of the pool that rings come from."""
        sizes = (self.window, self.kv_tokens, self.max_context, self.max_batch, self.step_tokens)
        return window_pages(*sizes) if self.window else (0, 0)

    def pool(self, *, windowed: bool) -> int:
        return self.windowed[1] if windowed else self.pages


class Batch:
    """Tokens past `live` are padding up to a recorded size: token 0 at position 0, in no sequence."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.token_ids, self.positions, self.segment_of, self.lengths = (
            _integers(limits.step_tokens) for _ in range(4)
        )
        self._table = _integers(limits.max_batch, -(-limits.max_context // PAGE_TOKENS))
        self._window_table = torch.zeros_like(self._table) if limits.window else self._table
        self.sampled_rows = _integers(limits.max_batch)
        self.live, self.live_samples = _integers(1), _integers(1)
        self.segments: Sequence[Segment] = ()
        self.tokens = self.samples = 0
        self.size = 0
        """Tokens with the padding."""
        self.derived: dict[object, object] = {}
        """What one layer has worked out from this batch for the others."""
        self._arrays = [tensor.numpy() for tensor in self.buffers]

    @property
    def buffers(self) -> list[torch.Tensor]:
        sizes = [self.live, self.live_samples, self.lengths]
        return [
            self.token_ids,
            self.positions,
            self.sampled_rows,
            self._table,
            self._window_table,
            self.segment_of,
            *sizes,
        ]

    def table(self, window: int) -> torch.Tensor:
        """Each segment's pages."""
        return self._window_table if window else self._table

    def pages(self, window: int) -> tuple[torch.Tensor, ...]:
        """What the attention kernels take."""
        return self.table(window), self.segment_of, self.positions, self.live

    def fill(self, step: Step) -> None:
        """The kernels trust these buffers with raw memory, so a step that would leave its bounds is refused."""
        token_ids, positions, sampled_rows, table, window_table, segment_of, live, live_samples, lengths = self._arrays
        token_ids[:], positions[:], sampled_rows[:] = 0, 0, 0
        self.segments, self.tokens, self.samples = step.segments, 0, 0
        self.derived.clear()
        for index, segment in enumerate(step.segments):
            pages, start, count = list(segment.pages), segment.start, segment.count
            fits = start >= 0 and count > 0 and start + count <= min(len(pages) * PAGE_TOKENS, self._limits.max_context)
            if not fits or min(pages) < 0 or max(pages) >= self._limits.pages:
                raise ValueError("a segment lies outside its pages")
            table[index, : len(pages)] = pages
            if self._limits.window:
                ring, (size, pool) = list(segment.window_pages), self._limits.windowed
                if len(ring) < min(size, len(pages)) or min(ring) < 0 or max(ring) >= pool:
                    raise ValueError("a segment lies outside its window's pages")
                window_table[index, : len(pages)] = np.resize(ring, len(pages))
            lengths[self.tokens : self.tokens + count] = segment.length
            positions[self.tokens : self.tokens + count] = range(start, start + count)
            segment_of[self.tokens : self.tokens + count] = index
            self.tokens += count
            if segment.sample:
                sampled_rows[self.samples] = self.tokens - 1
                self.samples += 1
        if self.tokens != len(step.token_ids) or self.tokens > len(token_ids):
            raise ValueError("a step's segments do not cover its tokens")
        token_ids[: self.tokens] = list(step.token_ids)
        live[0], live_samples[0], self.size = self.tokens, self.samples, self.tokens


def _integers(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int64)
