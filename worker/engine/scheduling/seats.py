"""What a running sequence holds of the KV cache, which is the same on every stage."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorherd.sizes import PAGE_TOKENS, pages_for
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.scheduling.pool import Pool, extend_names


@dataclass(eq=False)
class Seat:
    salt: bytes | None
    """Only seats with the same salt share pages. Without one, it shares none."""
    pages: list[int] = field(default_factory=list)
    window: dict[int, int] = field(default_factory=dict)
    """The pages of the layers with a sliding window, by their number in the sequence."""
    names: list[bytes] = field(default_factory=list)
    named: int = 0
    sent: int = 0
    """Tokens that steps have carried, or that it found in the cache."""


class Seats:
    """Stages take steps in order, so a page may be shared once it is sent, and reused once it is freed."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._full, self._windows = limits, Pool(limits.pages), Pool(limits.pool(windowed=True))
        self._unpromised = limits.pool(windowed=True)
        """Window pages are taken as the window moves, so each seat is promised as many as it can hold at once."""

    @property
    def free(self) -> int:
        return self._full.free

    def admit(self, seat: Seat, tokens: Sequence[int], spare: int) -> bool:
        """Give a new seat its pages, if `spare` more would be left."""
        needed, known = pages_for(len(tokens)), self._known(seat, tokens)
        own = needed - sum(map(self._full.is_in_use, seat.names[:known]))
        if own + spare > self.free or not self._promise(0, needed, spare):
            return False
        self._adopt(seat, known)
        seat.pages.extend(self._full.take() for _ in range(needed - known))
        return True

    def grow(self, seat: Seat, tokens: int) -> bool:
        if (more := pages_for(tokens) - len(seat.pages)) <= 0:
            return True
        if more > self.free or not self._promise(len(seat.pages), pages_for(tokens), 0):
            return False
        seat.pages.extend(self._full.take() for _ in range(more))
        return True

    def catch_up(self, seat: Seat, tokens: Sequence[int]) -> int:
        """Skip what others have sent since it was admitted, and return how many tokens that is."""
        before = seat.sent
        self._adopt(seat, self._known(seat, tokens))
        return seat.sent - before

    def send(self, seat: Seat, count: int) -> tuple[list[int], list[int]]:
        """Return the pages up to the last of `count` more tokens, and those of them that a window covers."""
        first, end = self._limits.first_seen(seat.sent), pages_for(seat.sent + count)
        seat.sent += count
        if not self._limits.window:
            return seat.pages[:end], []
        self._windows.release([seat.window.pop(at) for at in list(seat.window) if at < first])
        seat.window |= {at: self._windows.take() for at in range(first, end) if at not in seat.window}
        return seat.pages[:end], [seat.window[at] for at in range(first, end)]

    def publish(self, seat: Seat, tokens: Sequence[int]) -> None:
        """Let others share the pages that are full of tokens which are certain."""
        if seat.salt is not None and (end := min(seat.sent, len(tokens)) // PAGE_TOKENS) > seat.named:
            extend_names(seat.names, seat.salt, tokens)
            for at in range(seat.named, end):
                self._full.name(seat.pages[at], seat.names[at])
                if at in seat.window:
                    self._windows.name(seat.window[at], seat.names[at])
            seat.named = end

    def vacate(self, seat: Seat) -> None:
        """A page is of no use without those before it, so the last are the first to be reused."""
        self._promise(len(seat.pages), 0, 0)
        self._full.release(reversed(seat.pages))
        self._windows.release(seat.window.values())

    def _known(self, seat: Seat, tokens: Sequence[int]) -> int:
        """The pages after which it could go on. Its last token must run, since no logits are kept."""
        if seat.salt is None:
            return 0
        extend_names(seat.names, seat.salt, tokens)
        start = seat.sent // PAGE_TOKENS
        ahead = itertools.islice(seat.names, start, (len(tokens) - 1) // PAGE_TOKENS)
        end = start + sum(1 for _ in itertools.takewhile(self._full.__contains__, ahead))
        for at in reversed(range(end) if self._limits.window else ()):
            if end <= start or at < self._limits.first_seen(end * PAGE_TOKENS):
                break
            end = end if seat.names[at] in self._windows else at
        return end

    def _adopt(self, seat: Seat, known: int) -> None:
        if known * PAGE_TOKENS <= seat.sent:
            return
        own = slice(seat.sent // PAGE_TOKENS, known)
        replaced = seat.pages[own]
        seat.pages[own] = map(self._full.share, seat.names[own])
        self._full.release(replaced)
        seat.sent, seat.named = known * PAGE_TOKENS, known
        replaced = list(seat.window.values())
        covered = range(self._limits.first_seen(seat.sent), known) if self._limits.window else ()
        seat.window = {at: self._windows.share(seat.names[at]) for at in covered}
        self._windows.release(replaced)

    def _promise(self, had: int, needs: int, spare: int) -> bool:
        most = self._limits.windowed[0]
        more = min(needs, most) - min(had, most)
        if more > 0 and more + spare > self._unpromised:
            return False
        self._unpromised -= more
        return True
