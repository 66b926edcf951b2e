"""Turns an answer's tokens into text as they come."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 8


class Transcript:
    """Text is held back while it ends inside a character.

    A token's text can depend on the one before, so each is decoded after the last whole character.
    """

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int]) -> None:
        self._decode = decode
        tails = (list(context[-count:]) for count in range(1, _CONTEXT_TOKENS + 1))
        self._window = next((tail for tail in tails if decode(tail)[:1] not in ("", _INCOMPLETE)), [])
        self._known = len(self._window)
        """Tokens of the window that were there before the present run of unsettled ones."""
        self._shown = len(decode(self._window).removesuffix(_INCOMPLETE))
        """Characters of the window's text that have been taken."""

    def add(self, token: int | None, *, last: bool = False) -> str:
        """Return the text that is now certain. `token` is None for one that is not to be shown."""
        self._window += [] if token is None else [token]
        text = self._decode(self._window)
        settled = text if last else text.rstrip(_INCOMPLETE)
        new = settled[self._shown :]
        fresh, self._shown = len(settled) > self._shown, max(self._shown, len(settled))
        if fresh and settled == text:
            self._window = self._window[self._known :]
            self._known, self._shown = len(self._window), len(self._decode(self._window))
        return new


class Stops:
    """Text is held back while it ends in what may become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = list(stops), ""
        self.stopped = ""
        """The one that has ended the text."""

    def add(self, text: str, *, last: bool) -> str:
        self._held += text
        if found := [(at, stop) for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            end, self.stopped = min(found)
            return self._held[:end]
        kept = 0 if last else max((overlap(self._held, stop) for stop in self._stops), default=0)
        certain, self._held = self._held[: len(self._held) - kept], self._held[len(self._held) - kept :]
        return certain


def overlap(text: str, marker: str) -> int:
    """How much of the end of `text` may yet become `marker`."""
    return next((size for size in range(min(len(marker) - 1, len(text)), 0, -1) if text.endswith(marker[:size])), 0)
