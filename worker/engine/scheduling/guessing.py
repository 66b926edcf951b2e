"""Speculation: guesses that an answer goes on as an earlier run of its own tokens did.

A step checks the guesses, and keeps only those that the sampler would have picked, so they never change an answer.
Their number follows how often a match of that length has been right, and what a larger step costs.
"""

import itertools
import math
import sys
from collections.abc import Sequence

MOST_GUESSES = 15
LONGEST_SEARCH, LONGEST_MATCH = 8, 24
LEAST_CHANCE = 0.25
FORGETTING = 1.05
MEMORY = 64
"""Outcomes over which the odds of each length of match are averaged."""


class Pace:
    """What a step costs: a sweep over the weights, or the arithmetic of its tokens, whichever is more."""

    def __init__(self) -> None:
        self._sweep = self._token = math.inf

    def note(self, tokens: int, seconds: float) -> None:
        """Whatever else runs on the hosts only ever slows a step, so the least counts, until it is long ago."""
        if seconds > 0:
            self._sweep = min(self._sweep * (FORGETTING if tokens == 1 else 1), seconds)
            self._token = min(self._token * (FORGETTING if tokens >= 4 * self.balance else 1), seconds / tokens)

    @property
    def balance(self) -> float:
        """The tokens whose arithmetic takes as long as a sweep."""
        return self._sweep / self._token if self._sweep < math.inf else math.inf

    def cost(self, tokens: int) -> float:
        return float((1 + (tokens / self.balance) ** 4) ** 0.25)


class Trail:
    """For one sequence: the latest earlier place at which its last `length` tokens stand."""

    def __init__(self) -> None:
        self._text = ""  # A character for each token, which lets `rfind` do the search.
        self._next = self.length = 0

    def follow(self, tokens: Sequence[int]) -> tuple[int, bool] | None:
        """If there is just one new token, return the length of the match that foretold it, and whether rightly."""
        new, outcome = "".join(chr(each % sys.maxunicode) for each in tokens[len(self._text) :]), None
        if len(new) == 1 and self.length:
            outcome = self.length, self._text[self._next] == new
        if new:
            self._text += new
            self._next, self.length = (self._next + 1, self.length + 1) if outcome and outcome[1] else (0, 0)
            while self.length < min(LONGEST_SEARCH, len(self._text) - 1):
                if (start := self._text.rfind(self._text[-self.length - 1 :], 0, -1)) < 0:
                    break
                self._next, self.length = start + self.length + 1, self.length + 1
        return outcome

    def ahead(self, tokens: Sequence[int], count: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(tokens[self._next : self._next + count]), count))


class Odds:
    """How often a match of each length has foretold the next token. It learns even while no guess is sent."""

    def __init__(self) -> None:
        self._chances = [length / (length + 3) for length in range(LONGEST_MATCH + 1)]

    def learn(self, length: int, right: bool) -> None:
        at = min(length, LONGEST_MATCH)
        self._chances[at] += (right - self._chances[at]) / MEMORY

    def deal(self, trails: Sequence[tuple[Trail, int]], room: int, pace: Pace) -> list[int]:
        """How many guesses, up to each trail's limit, give a step the most tokens for its time."""
        offers = []
        for number, (trail, most) in enumerate(trails):
            if not trail.length:
                continue
            chance = 1.0
            for length in range(trail.length, trail.length + min(most, MOST_GUESSES)):
                chance *= self._chances[min(length, LONGEST_MATCH)]
                if chance >= LEAST_CHANCE:
                    offers.append((chance, number))
        counts, size, expected = [0] * len(trails), len(trails), float(len(trails))
        for chance, number in sorted(offers, reverse=True)[: max(room, 0)]:
            if (expected + chance) / pace.cost(size + 1) <= expected / pace.cost(size):
                break
            counts[number], size, expected = counts[number] + 1, size + 1, expected + chance
        return counts
