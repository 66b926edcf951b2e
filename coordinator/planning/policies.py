"""Ranks devices for a deployment that does not leave the choice to the search. Others plug in by entry point."""

import functools
from collections.abc import Callable, Sequence

from tensorherd.coordinator.planning.offers import Offer, hop
from tensorherd.errors import InvalidRequest
from tensorherd.plugins import find_named

Policy = Callable[[Offer, Sequence[Offer]], float]
"""Scores a device, given those that are taken already. The lowest is taken next."""
MOST_RANKED = 128


def locality(offer: Offer, taken: Sequence[Offer]) -> float:
    """The first is one that has a near neighbour."""
    if not taken:
        return min((path.latency + 2**16 / path.bandwidth for path in offer.paths.values() if path.host), default=1)
    return hop(taken[0], offer).seconds() + hop(taken[-1], offer).seconds()


_BUILT_IN: dict[str, Policy] = {
    "first-fit": lambda *_: 0,
    "best-fit": lambda offer, _: offer.free_bytes,
    "round-robin": lambda offer, _: offer.shards,
    "memory": lambda offer, _: -offer.free_bytes,
    "compute": lambda offer, _: -offer.flops,
    # A load is a heartbeat old, so deployments in a row would all go one way without the count.
    "load": lambda offer, _: offer.load + offer.shards / 20,
    "locality": locality,
}


@functools.cache
def find_placement(name: str) -> Policy | None:
    return None if name == "auto" else find_named("placement", name, _BUILT_IN, "tensorherd.placements", "auto")


def ranked(
    offers: Sequence[Offer], policy: Policy, taken: Sequence[Offer] = (), most: int = MOST_RANKED
) -> list[Offer]:
    order, left = list(taken), [offer for offer in offers if offer not in taken]
    try:
        while left and len(order) < most:
            order.append(min(left, key=lambda offer: float(policy(offer, order))))
            left.remove(order[-1])
    except Exception as error:
        raise InvalidRequest(f"the placement policy failed: {error!r}") from None
    return order
