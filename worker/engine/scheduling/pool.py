"""KV pages. One that is full takes a name from the tokens up to its end, and others with those tokens can share it.

That is the prefix cache. Only the scheduler knows the names, since a page has one number on all stages.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from tensorherd.sizes import PAGE_TOKENS


def extend_names(names: list[bytes], salt: bytes, tokens: Sequence[int]) -> None:
    """To one for each full page of `tokens`."""
    for end in range((len(names) + 1) * PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        own = array("i", tokens[end - PAGE_TOKENS : end]).tobytes()
        names.append(hashlib.sha256((names[-1] if names else salt) + own).digest())


class Pool:
    """A named page that nobody uses keeps its content until no other is left, and the longest unused goes first."""

    def __init__(self, size: int) -> None:
        self._blank = list(reversed(range(size)))
        self._idle = OrderedDict[int, None]()
        self._users = Counter[int]()
        self._pages: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def __contains__(self, name: bytes) -> bool:
        return name in self._pages

    def is_in_use(self, name: bytes) -> bool:
        return self._pages[name] not in self._idle

    def take(self) -> int:
        page = self._blank.pop() if self._blank else self._idle.popitem(last=False)[0]
        if name := self._names.pop(page, None):
            del self._pages[name]
        self._users[page] = 1
        return page

    def share(self, name: bytes) -> int:
        page = self._pages[name]
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def name(self, page: int, name: bytes) -> None:
        if name not in self._pages:
            self._pages[name], self._names[page] = page, name

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page] and page in self._names:
                self._idle[page] = None
            elif not self._users[page]:
                self._blank.append(page)
