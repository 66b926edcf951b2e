"""The rings of devices that are worth cutting a model over: all of them in a small cluster, and a few in a large."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tensorherd.coordinator.planning.costs import Kinds
from tensorherd.coordinator.planning.offers import Offer, hop
from tensorherd.coordinator.planning.policies import MOST_RANKED, locality, ranked
from tensorherd.coordinator.planning.shapes import Group, Order, Shape

EXHAUSTIVE_DEVICES = 5
FAR = 3
"""How many times the usual time its links take, for a host to be ranked last."""
MOST_COUNTS = 10


def grouped(offers: Sequence[Offer], degree: int, count: int) -> Order:
    return tuple(tuple(offers[at * degree : (at + 1) * degree]) for at in range(count))


def sampled(counts: Sequence[int]) -> Sequence[int]:
    """The first few and the last, and ever wider steps between."""
    if len(counts) <= MOST_COUNTS:
        return counts
    return [counts[at - 1] for at in dict.fromkeys(np.geomspace(1, len(counts), MOST_COUNTS).round().astype(int))]


def every_order(offers: Sequence[Offer], degree: int, count: int) -> Iterator[Order]:
    """Among a stage's ranks, only which is first matters."""
    if not count:
        yield ()
        return
    for members in itertools.combinations(offers, degree):
        for rest in every_order([offer for offer in offers if offer not in members], degree, count - 1):
            yield from (((*members[at:], *members[:at]), *rest) for at in range(degree))


def first_orders(shape: Shape, seconds: Callable[[Offer], float], needed: float) -> Iterator[Order]:
    """`seconds` says how slow a device is, and `needed` the least memory that will do."""
    offers = sorted(shape.open, key=lambda offer: (seconds(offer), offer.shards, -offer.free_bytes))
    if len(offers) <= EXHAUSTIVE_DEVICES:
        for degree in shape.degrees:
            yield from (order for count in shape.counts(degree) for order in every_order(offers, degree, count))
        return
    roomy = sorted(offers, key=lambda offer: -offer.free_bytes)
    kept = {
        *offers[: MOST_RANKED // 2],
        *roomy[: max(MOST_RANKED // 2, shape.counts(shape.degrees[0])[0] * shape.degrees[0])],
    }
    offers = [offer for offer in offers if offer in kept]
    near, far = near_and_far(offers)
    tour = ranked(offers, locality, near[:1])
    position = {offer: at for at, offer in enumerate(tour)}
    rankings = [near + far, [*sorted(near, key=roomy.index), *far], tour, offers, *_by_hosts(shape, offers)]
    for degree in shape.degrees:
        counts = shape.counts(degree)
        for ranking in dict.fromkeys(map(tuple, rankings + _roomy_among_fast(near, degree * counts[-1]))):
            room = np.cumsum([0, *(offer.free_bytes for offer in ranking)])
            for count in sampled([c for c in counts if c * degree < len(room) and room[c * degree] >= needed]):
                order = grouped(ranking, degree, count)
                yield tuple(sorted(order, key=lambda group: position.get(group[0], 0)))
                yield order[::-1]  # The best is last, where the head is.


def near_and_far(offers: Sequence[Offer]) -> tuple[list[Offer], list[Offer]]:
    sample = offers[:: max(len(offers) // 16, 1)]
    distance = {a: statistics.median_low(hop(a, b).seconds() for b in sample if b is not a) for a in offers}
    limit = FAR * statistics.median_low(distance.values())
    return [each for each in offers if distance[each] <= limit], [each for each in offers if distance[each] > limit]


def _by_hosts(shape: Shape, offers: Sequence[Offer]) -> list[list[Offer]]:
    """Where hosts have several devices: those of the fastest hosts, and those of the roomiest."""
    hosts: dict[str, list[Offer]] = {}
    for offer in offers:
        hosts.setdefault(offer.node_id, []).append(offer)
    roomy = sorted(hosts.values(), key=lambda own: -sum(offer.free_bytes for offer in own))
    each = ([*hosts.values()][: shape.most_hosts], roomy[: shape.most_hosts]) if len(hosts) < len(offers) else ()
    return [list(itertools.chain(*own)) for own in each]


def _roomy_among_fast(offers: Sequence[Offer], most: int) -> list[list[Offer]]:
    """When only `most` may be used, the fastest may be too small."""
    sizes = sampled(range(most + 1, len(offers))) if 2 * most <= len(offers) else ()
    return [sorted(offers[:size], key=lambda offer: -offer.free_bytes) for size in sizes]


def neighbours(shape: Shape, order: Order) -> Iterator[Order]:
    """With two devices exchanged or a stage moved, added or dropped, or the same devices under another degree."""
    if not order:
        return
    used, degree = [offer for group in order for offer in group], len(order[0])
    unused = [offer for offer in shape.open if offer not in used]
    everyone = used + unused
    for one, other in itertools.product(range(len(used)), range(len(everyone))):
        if one < other:
            changed = list(everyone)
            changed[one], changed[other] = changed[other], changed[one]
            yield grouped(changed, degree, len(order))
    spare: list[Group] = [tuple(unused[at : at + degree]) for at in range(len(unused) - degree + 1)]
    for at, moved in enumerate(order):
        rest = (*order[:at], *order[at + 1 :])
        yield from ((*rest[:to], moved, *rest[to:]) for to in range(len(order)))
        if len(rest) in shape.counts(degree):
            yield rest
    if len(order) + 1 in shape.counts(degree):
        yield from ((*order[:at], group, *order[at:]) for group in spare for at in range(len(order) + 1))
    for each, count in itertools.product(shape.degrees, range(1, len(everyone) + 1)):
        if count in shape.counts(each) and abs(each * count - len(used)) <= each and each * count <= len(everyone):
            yield grouped(everyone, each, count)


def by_towers(kinds: Kinds, shape: Shape) -> Iterator[Order]:
    """For each tower in turn, the fastest few of the devices that it allows."""
    towers = list(dict.fromkeys(unit.tower for unit in kinds.profile.layers))
    fastest = sorted(shape.open, key=lambda offer: -offer.bandwidth)
    allowed = [[offer for offer in fastest if name not in kinds.towers_against(offer)] for name in towers]
    for counts in itertools.product(*(sampled(range(1, len(own) + 1)) for own in allowed)):
        taken: dict[int, list[Offer]] = {}
        for at in sorted(range(len(towers)), key=lambda at: len(allowed[at])):
            used = {*itertools.chain(*taken.values())}
            taken[at] = [offer for offer in allowed[at] if offer not in used][: counts[at]]
        ring = tuple((offer,) for at in sorted(taken) for offer in taken[at])
        if len(ring) in shape.counts(1) and 1 in shape.degrees:
            yield ring
