"""What every contestant in the serving benchmark is asked to do."""

import random
from dataclasses import dataclass

PROMPT_TOKENS, NEW_TOKENS = 128, 64


@dataclass(frozen=True)
class Speed:
    """Tokens a second, over all streams."""

    prompt: float
    decode: float

    def best(self, other: "Speed") -> "Speed":
        return Speed(max(self.prompt, other.prompt), max(self.decode, other.decode))


def prompts(streams: int) -> list[list[int]]:
    """Random, so that no two share a prefix."""
    return [[random.randrange(100, 30000) for _ in range(PROMPT_TOKENS)] for _ in range(streams)]
