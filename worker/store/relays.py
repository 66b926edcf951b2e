"""Remembers who took each chunk from this worker, so that the next caller can be sent on to them."""

from collections.abc import Collection

from tensorherd.recent import Recent

CHUNKS = 2**16
TAKERS = 4
CROWDED_SECONDS = 1


class Relays:
    def __init__(self) -> None:
        self._takers = Recent[bytes, tuple[str, ...]](CHUNKS)
        self._callers: dict[str, float] = {}

    def pass_on(self, key: bytes, caller: str, avoid: Collection[str], claim: bool, now: float) -> str:
        """Note the caller as a taker, and return whom it should ask instead, if anyone.

        A holder sends it on only while others want its link too. A caller that comes back was let down, or has lost
        the chunk, so the takers start afresh with it.
        """
        self._callers = {other: at for other, at in self._callers.items() if now - at < CROWDED_SECONDS} | {caller: now}
        takers = self._takers.get(key) or ()
        takers = () if caller in takers else takers
        self._takers.put(key, (caller, *takers)[:TAKERS])
        willing = takers if claim or len(self._callers) > 1 else ()
        return next((taker for taker in willing if taker not in avoid), "")
