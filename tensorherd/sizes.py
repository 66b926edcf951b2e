"""The sizes that workers compute by, which the planner must know to predict their memory and time."""

PAGE_TOKENS = 16
DEFAULT_CONTEXT = 8192
UNBOUNDED = 2**20
"""The context of a model that states none. No context may be longer."""
GATHERED_TOKENS = 2**14
"""The most cached tokens that attention through torch copies out of their pages at once, but for one long sequence."""
WIDENED_VALUES = 2**21
"""The most quantised weights that a product through torch widens at once."""
QUANTISED_GROUP = 32
"""Neighbouring weights that share a scale."""
DIRECT_BYTES = 2**15
"""Up to this size, a sum is quickest if everyone sends everything to everyone."""
PASS_TOKENS = 1024
"""Tokens or patches in one padded batch, unless a single input has more."""
WINDOW_POOL = 2**14
"""Tokens that layers with a sliding window may cache at least, so that many short sequences find room."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def window_pages(window: int, kv_tokens: int, max_context: int, max_batch: int, step_tokens: int) -> tuple[int, int]:
    """For layers with a sliding window: the most pages that one sequence holds, and the pages for them all."""
    ring = pages_for(window + step_tokens) + 1
    wanted = max(-(-kv_tokens // max_context) * (ring + 1), WINDOW_POOL // PAGE_TOKENS)
    return ring, min(pages_for(kv_tokens), max_batch * (ring + 1), wanted)


def sampled_rows(max_batch: int, step_tokens: int) -> int:
    """The most tokens of a step that get logits. Even a batch of one has room for guesses."""
    return min(max(max_batch, 16), step_tokens)
