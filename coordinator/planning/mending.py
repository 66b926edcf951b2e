"""Lays a replica out again with as few bytes moved as can be. A pure function, like the planner."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorherd.coordinator.defaults import least_kv_tokens
from tensorherd.coordinator.placements import stages_of
from tensorherd.coordinator.planning.costs import Kinds, Table, spans, units
from tensorherd.coordinator.planning.cutting import cheapest_cut, no_layers
from tensorherd.coordinator.planning.offers import Offer
from tensorherd.coordinator.planning.ranks import TYPICAL_BATCH, Ranks
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import ModelProfile
from tensorherd.v1.state_pb2 import PlacedShard, Placement

Held = Mapping[str, NDArray[np.float64]]
"""For each node, the share that it has on its disk of each of `units`."""
RELOAD = 0.02
"""What a byte that is read again from a disk costs, beside one that crosses the network."""
STAGE_BYTES = 2**10
"""What another stage costs, which only breaks ties."""
CANDIDATES = 4
MOST_NEW = 16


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
        kinds, least = Kinds(self.profile, self.spec), least_kv_tokens(self.spec, self.profile)
        mend = self._substituted if any(shard.share.ranks for shard in self.old.shards) else self._cut_again
        return next(filter(None, (mend(kinds, each) for each in dict.fromkeys((self.old.kv_tokens, least)))), None)

    def download(self, layout: Placement) -> float:
        """The most bytes that one of its hosts must fetch."""
        new = (shard for shard in layout.shards if shard not in self.kept)
        return max((self._missing(each.node)[each.first_layer, each.end_layer] for each in new), default=0.0)

    def _cut_again(self, kinds: Kinds, kv_tokens: int) -> Placement | None:
        orders, least, best = list(filter(self._allows, self._orders())), np.inf, None
        alone = {offer: Ranks(kinds, [offer]) for offer in dict.fromkeys(itertools.chain(*orders))}
        tables = {offer: self._table(ranks, kv_tokens) for offer, ranks in alone.items()}
        for order in orders:
            cost, bounds = cheapest_cut([tables[offer] for offer in order], np.add)
            if cost < least:
                least, best = cost, list(zip(order, itertools.pairwise(bounds), strict=True))
        shards = [self._kept(offer, span) or alone[offer].placed(span, kv_tokens)[0] for offer, span in best or ()]
        return Placement(shards=shards, kv_tokens=kv_tokens) if shards else None

    def _substituted(self, kinds: Kinds, kv_tokens: int) -> Placement | None:
        """Among tensor ranks, a spare device takes a lost one's very slice, or else all must load again."""
        if any(pair <= {shard.node for shard in self.kept} for pair in self.apart):
            return None
        own = {shard.id: offer for offer in self.offers if (shard := self._kept(offer))}
        shards = []
        for stage in stages_of(self.old):
            for rank, shard in enumerate(stage):
                span = (shard.first_layer, shard.end_layer)
                if shard.id in own:
                    shards.append(shard)
                    continue
                spare = (
                    each for each in self.offers if each not in own.values() and self._allows([*own.values(), each])
                )
                for offer in sorted(spare, key=lambda each: (self._missing(each.node_id)[span], -each.bandwidth)):
                    ranks = Ranks.like(kinds, [offer] * len(stage), stage)
                    if (
                        kinds.of(offer).dtype == shard.dtype
                        and ranks.resident(rank, kv_tokens)[span] <= offer.free_bytes
                    ):
                        own[shard.id] = offer
                        shards.append(ranks.placed(span, kv_tokens)[rank])
                        shards[-1].seconds = max(shard.seconds, ranks.seconds(TYPICAL_BATCH)[span])
                        break
                else:
                    return None
        return Placement(shards=shards, kv_tokens=kv_tokens)

    def _allows(self, offers: Sequence[Offer]) -> bool:
        hosts, spec = {offer.node_id for offer in offers}, self.spec
        few = len(offers) <= (spec.max_devices or np.inf) and len(hosts) <= (spec.max_hosts or np.inf)
        return few and not any(pair <= hosts for pair in self.apart)

    def _kept(self, offer: Offer, span: tuple[int, int] | None = None) -> PlacedShard | None:
        here = (each for each in self.kept if (each.node, each.device) == (offer.node_id, offer.device))
        return next((each for each in here if span in (None, (each.first_layer, each.end_layer))), None)

    def _missing(self, node: str) -> Table:
        sizes = np.array([unit.stored_bytes for unit in units(self.profile)], np.float64)
        return spans(sizes * (1 - self.held.get(node, np.zeros(1))))

    def _table(self, ranks: Ranks, kv_tokens: int) -> Table:
        [offer], [costs] = ranks.offers, ranks.costs
        seconds, kept = ranks.seconds(TYPICAL_BATCH) + ranks.delays(kv_tokens), self._kept(offer)
        table = self._missing(offer.node_id) + RELOAD * costs.weights.share(1, 1) + STAGE_BYTES * (1 + seconds)
        table += np.inf if kept and not self.stretch else no_layers(len(table))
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

    def essence(shard: PlacedShard) -> object:
        place = (shard.node, shard.device, shard.dtype, shard.first_layer, shard.end_layer)
        return place, shard.share.SerializeToString(), shard.paged_bytes

    same = {essence(shard): shard for shard in old.shards}
    shards = [same.get(essence(shard), shard) for shard in layout.shards]
    kv_tokens = min(layout.kv_tokens, old.kv_tokens) if any(s in old.shards for s in shards) else layout.kv_tokens
    return Placement(shards=shards, kv_tokens=kv_tokens)
