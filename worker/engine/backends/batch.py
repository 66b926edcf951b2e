"""The flat batch of one step, in buffers that keep their place from step to step."""

from collections.abc import Sequence

import torch

from tensorherd.sizes import PAGE_TOKENS, pages_for
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.worker.engine.backends.copies import staged
from tensorherd.worker.engine.limits import Limits


class Buffers:
    """Views of one block of integers, which goes to a GPU in one copy."""

    def __init__(self, limits: Limits, device: torch.device | str) -> None:
        table = limits.max_batch * pages_for(limits.max_context)
        sizes = [*[limits.step_tokens] * 4, limits.samples, 1, 1, table, table if limits.window else 0]
        self.memory = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        *self.rows, table_row, window_row = self.memory.split(sizes)
        self.token_ids, self.positions, self.segment_of, self.lengths, self.sampled, self.live, self.samples = self.rows
        self.table: torch.Tensor = table_row.view(limits.max_batch, -1)
        self.window_table: torch.Tensor = window_row.view_as(self.table) if limits.window else self.table

    def table_for(self, window: int) -> torch.Tensor:
        """Each segment's pages."""
        return self.window_table if window else self.table


class Batch:
    """Tokens past `live` are padding up to a recorded size: token 0 at position 0, in no sequence."""

    def __init__(self, limits: Limits, device: torch.device | str = "cpu") -> None:
        self._limits, self.host = limits, Buffers(limits, "cpu")
        self.placed = self.host if str(device) == "cpu" else Buffers(limits, device)
        self.segments: Sequence[Segment] = ()
        self.tokens = self.samples = 0
        self.size = 0
        """Tokens with the padding."""
        self.derived: dict[object, object] = {}
        """What one layer has worked out from this batch for the others."""
        self._arrays = [tensor.numpy() for tensor in (*self.host.rows, self.host.table, self.host.window_table)]

    def pages(self, window: int) -> tuple[torch.Tensor, ...]:
        """What the attention kernels take."""
        return self.placed.table_for(window), self.placed.segment_of, self.placed.positions, self.placed.live

    def fill(self, step: Step) -> None:
        """The kernels trust these buffers with raw memory, so a step that would leave its bounds is refused."""
        token_ids, positions, segment_of, lengths, sampled, live, samples, table, window_table = self._arrays
        limits = self._limits
        token_ids[:] = positions[:] = sampled[:] = 0
        self.segments, self.tokens, self.samples = step.segments, 0, 0
        self.derived.clear()
        for index, segment in enumerate(step.segments):
            pages, start, count = list(segment.pages), segment.start, segment.count
            fits = start >= 0 and start + count <= min(len(pages) * PAGE_TOKENS, limits.max_context)
            if not fits or not 0 <= segment.guesses < count or min(pages) < 0 or max(pages) >= limits.pages:
                raise ValueError("a segment lies outside its pages")
            table[index, : len(pages)] = pages
            if limits.window:
                seen, first = list(segment.window_pages), limits.first_seen(start)
                if first + len(seen) != len(pages) or min(seen) < 0 or max(seen) >= limits.pool(windowed=True):
                    raise ValueError("a segment lies outside its window's pages")
                window_table[index, first : len(pages)] = seen
            own = slice(self.tokens, self.tokens + count)
            lengths[own], positions[own], segment_of[own] = segment.length, range(start, start + count), index
            self.tokens += count
            drawn = range(self.tokens - 1 - segment.guesses, self.tokens) if segment.sample else ()
            for row in (*range(own.start, own.stop)[: len(segment.targets)], *drawn):
                sampled[self.samples] = row
                self.samples += 1
        if self.tokens != len(step.token_ids) or self.tokens > len(token_ids):
            raise ValueError("a step's segments do not cover its tokens")
        token_ids[: self.tokens] = list(step.token_ids)
        live[0], samples[0], self.size = self.tokens, self.samples, self.tokens
        if self.placed is not self.host:
            self._copy_to_device()

    def _copy_to_device(self) -> None:
        host, placed, rows = self.host, self.placed, len(self.segments)
        used = int(host.table.storage_offset()) + rows * host.table.shape[1]
        placed.memory[:used].copy_(staged(host.memory[:used], placed.memory.device), non_blocking=True)
        if self._limits.window:
            placed.window_table[:rows].copy_(staged(host.window_table[:rows], placed.memory.device), non_blocking=True)
