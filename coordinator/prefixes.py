"""Which beginnings of prompts a replica has lately been sent, and so probably has in its cache.

The coordinator has no tokenizer, so it goes by blocks of the prompt as it came.
"""

import itertools
from array import array
from collections import OrderedDict

from tensorherd.v1.inference_pb2 import GenerateRequest

BLOCK_TOKENS, TOKEN_BYTES = 64, 4
MOST_BLOCKS = 256


def marks(request: GenerateRequest) -> list[int]:
    """One for each block, which stands for everything up to its end."""
    size = BLOCK_TOKENS * TOKEN_BYTES
    texts = (
        f"{each.role}\0{each.content}{''.join(part.text for part in each.parts)}\0" for each in request.chat.messages
    )
    ids = array("I", (each % 2**32 for each in request.token_ids.ids[: MOST_BLOCKS * BLOCK_TOKENS]))
    data = ids.tobytes() or (request.text or "".join((*request.chat.tools, *texts)))[: MOST_BLOCKS * size].encode()
    blocks = (data[end - size : end] for end in range(size, min(len(data), MOST_BLOCKS * size) + 1, size))
    _, *found = itertools.accumulate(blocks, lambda before, block: hash((before, block)), initial=hash(request.caller))
    return found


class RecentPrompts:
    def __init__(self) -> None:
        self._seen = OrderedDict[int, None]()

    def note(self, sent: list[int], kv_tokens: int) -> None:
        for mark in reversed(sent):
            self._seen[mark] = None
            self._seen.move_to_end(mark)
        while len(self._seen) > kv_tokens // BLOCK_TOKENS:
            self._seen.popitem(last=False)

    def tokens(self, asked: list[int]) -> int:
        return BLOCK_TOKENS * sum(1 for _ in itertools.takewhile(self._seen.__contains__, asked))
