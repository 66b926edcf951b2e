"""Chooses among replicas. A policy scores one, and the lowest wins. Others plug in through `tensorherd.balancers`."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorherd.plugins import find_named

REQUEST_TOKENS, MOST_DETOUR = 256, 8
"""So many cached tokens make up for one more request under way, up to so many requests."""


@dataclass(frozen=True)
class Candidate:
    id: str
    nodes: tuple[str, ...]
    """The names of its workers."""
    requests: int
    """Under way."""
    due: float
    """Rises by the inverse of its weight with each request."""
    response_seconds: float
    """To the first token, lately."""
    kv_share: float
    """Of its KV pages that are in use."""
    host_load: float
    """Of its busiest host's CPU."""
    cached_tokens: int = 0
    """About how much of this request's prompt it has in its cache."""


Policy = Callable[[Candidate], float]
_BUILT_IN: dict[str, Policy] = {
    "least-loaded": lambda replica: replica.requests - min(replica.cached_tokens / REQUEST_TOKENS, MOST_DETOUR),
    "round-robin": lambda _: 0,
    "weighted": lambda replica: replica.due,
    "response-time": lambda replica: replica.response_seconds * (replica.requests + 1),
    # The two shares are a heartbeat old, so a burst would all go one way without the count.
    "resources": lambda replica: replica.kv_share + replica.host_load + replica.requests / 20,
}


@functools.cache
def find_policy(name: str) -> Policy:
    return find_named("balancing", name, _BUILT_IN, "tensorherd.balancers")


def choose(candidates: Sequence[Candidate], policy: str, key: str) -> Candidate:
    """The first of `candidates` has waited longest, and wins a tie. A key moves only if its replica goes."""
    if key:
        return max(candidates, key=lambda each: hashlib.sha256(f"{each.id}{key}".encode()).digest())
    return min(candidates, key=find_policy(policy))
