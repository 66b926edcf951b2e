"""The most that a stage is asked to hold."""

import functools
from dataclasses import dataclass

from tensorherd.sizes import PAGE_TOKENS, pages_for, sampled_rows, window_pages


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    max_batch: int
    max_context: int
    kv_tokens: int
    window: int = 0
    """The longest sliding window."""
    rope_switch: int = 0
    """The length beyond which a sequence's cache must be computed again."""
    rewinds: bool = False
    """All that a sequence keeps is in its pages, so it can go on from any of its tokens."""

    @property
    def samples(self) -> int:
        return sampled_rows(self.max_batch, self.step_tokens)

    @property
    def pages(self) -> int:
        return pages_for(self.kv_tokens)

    @functools.cached_property
    def windowed(self) -> tuple[int, int]:
        """For layers with a sliding window: the most pages that a sequence holds, and the pages for them all."""
        sizes = (self.window, self.kv_tokens, self.max_context, self.max_batch, self.step_tokens)
        return window_pages(*sizes) if self.window else (0, 0)

    def first_seen(self, position: int) -> int:
        """The first of a sequence's pages that a token sees through the window."""
        return max(position + 1 - self.window, 0) // PAGE_TOKENS

    def pool(self, *, windowed: bool) -> int:
        return self.windowed[1] if windowed else self.pages
