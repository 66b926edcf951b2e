"""Lays a replica out again with as few bytes moved as can be. A pure function, like the planner."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorherd.coordinator.costs import Costs, Offer, Table, spans
from tensorherd.coordinator.planner import cheapest_cut, placed
from tensorherd.coordinator.state import context_for
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import ModelProfile, Unit
from tensorherd.v1.state_pb2 import PlacedShard, Placement

Held = Mapping[str, NDArray[np.float64]]
"""For each node, the share that it has on its disk of each of `units`."""
RELOAD = 0.02
"""What a byte that is read again from a disk costs, beside one that crosses the network."""
STAGE_BYTES = 2**10
"""What another stage costs, which only breaks ties."""
CANDIDATES = 4
MOST_NEW = 16


def units(profile: ModelProfile) -> list[Unit]:
    return [*profile.layers, profile.embedding, profile.head]


@dataclass(frozen=True)
class Repair:
    """`kept` are the shards that may stay, and `offers` where layers may go."""

    profile: ModelProfile
    spec: DeploymentSpec
    old: Placement
    kept: Sequence[PlacedShard]
    offers: Sequence[Offer]
    held: Held
    apart: Collection[frozenset[str]]
    """Pairs of nodes that cannot reach each other."""
    stretch: bool = True
    """Whether the shards that stay may take on more layers."""

    def best(self) -> Placement | None:
        least = self.spec.kv_tokens or context_for(self.spec, self.profile)
        kinds = {on_cpu: Costs(self.profile, self.spec, on_cpu) for on_cpu in {o.device == "cpu" for o in self.offers}}
        costs, best = {offer: kinds[offer.device == "cpu"] for offer in self.offers}, (np.inf, Placement())
        orders = [order for order in self._orders() if not any(p <= {o.node_id for o in order} for p in self.apart)]
        for kv_tokens in dict.fromkeys((self.old.kv_tokens, least)):
            tables = {o: self._table(o, costs[o], kv_tokens) for o in dict.fromkeys(itertools.chain(*orders))}
            for order in orders:
                cost, bounds = cheapest_cut([tables[offer] for offer in order], np.add)
                if cost < best[0]:
                    cut = zip(order, itertools.pairwise(bounds), strict=True)
                    shards = [self._kept(o, span) or placed(o, costs[o], span, kv_tokens) for o, span in cut]
                    best = (cost, Placement(shards=shards, kv_tokens=kv_tokens))
            if best[1].shards:
                return best[1]
        return None

    def download(self, layout: Placement) -> float:
        """The most bytes that one of its hosts must fetch."""
        new = (shard for shard in layout.shards if shard not in self.kept)
        return max((self._missing(each.node)[each.first_layer, each.end_layer] for each in new), default=0.0)

    def _kept(self, offer: Offer, span: tuple[int, int] | None = None) -> PlacedShard | None:
        here = (each for each in self.kept if (each.node, each.device) == (offer.node_id, offer.device))
        return next((each for each in here if span in (None, (each.first_layer, each.end_layer))), None)

    def _missing(self, node: str) -> Table:
        sizes = np.array([unit.stored_bytes for unit in units(self.profile)], np.float64)
        sizes *= 1 - self.held.get(node, np.zeros(1))
        return spans(sizes[:-2], sizes[-2], sizes[-1])

    def _table(self, offer: Offer, costs: Costs, kv_tokens: int) -> Table:
        seconds, kept = costs.seconds(offer), self._kept(offer)
        table = self._missing(offer.node_id) + RELOAD * costs.weights + STAGE_BYTES * (1 + seconds)
        table[(costs.memory(kv_tokens) > offer.free_bytes) | bool(kept and not self.stretch)] = np.inf
        if kept:
            table[kept.first_layer, kept.end_layer] = 0
        return table

    def _orders(self) -> Iterator[tuple[Offer, ...]]:
        """The survivors in their order, with newcomers in the gaps, or without one that is cut off from another."""
        ring = [next((o for o in self.offers if self._kept(o) == shard), None) for shard in self.old.shards]
        outside = [offer for offer in self.offers if offer not in ring]
        rings = [ring]
        for pair in self.apart:
            if pair <= {offer.node_id for offer in ring if offer}:
                rings = [[None if o and o.node_id == node else o for o in each] for each in rings[:8] for node in pair]
        lost = [s for s in self.old.shards if s not in self.kept] or self.old.shards

        def lacking(offer: Offer) -> tuple[float, float]:
            missing = self._missing(offer.node_id)
            return sum(missing[s.first_layer, s.end_layer] for s in lost), -offer.bandwidth

        rankings = (sorted(outside, key=lacking), sorted(outside, key=lambda offer: -offer.free_bytes))
        groups = [(), *((offer,) for ranking in rankings for offer in ranking[:CANDIDATES])]
        groups += [
            tuple(ranking[:count]) for ranking in rankings for count in range(2, min(len(outside), MOST_NEW) + 1)
        ]
        for each, group in itertools.product(rings, dict.fromkeys(groups)):
            gaps = [at for at, offer in enumerate(each) if offer is None]
            for first in range(len(gaps) if len(group) < len(gaps) else 1):
                slots = [[offer] if offer else [] for offer in each]
                for offer, gap in zip(group, itertools.islice(itertools.cycle(gaps), first, None), strict=False):
                    slots[gap].append(offer)
                if order := tuple(itertools.chain(*slots)):
                    yield order


def reusing(layout: Placement, old: Placement) -> Placement:
    """A fresh plan, with the old shards wherever they are the same."""
    same = {(s.node, s.device, s.dtype, s.first_layer, s.end_layer): s for s in old.shards}
    shards = [same.get((s.node, s.device, s.dtype, s.first_layer, s.end_layer), s) for s in layout.shards]
    kv_tokens = min(layout.kv_tokens, old.kv_tokens) if any(s in old.shards for s in shards) else layout.kv_tokens
    return Placement(shards=shards, kv_tokens=kv_tokens)
