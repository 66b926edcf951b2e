"""The devices of one stage with their shares of it, and what each run of layers would take on them."""

import functools
import itertools
import math
import secrets
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tensorherd.coordinator.placements import Place
from tensorherd.coordinator.planning.costs import ByUnit, Kinds, Table, spans
from tensorherd.coordinator.planning.offers import Hop, Offer, hop
from tensorherd.sizes import DIRECT_BYTES
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import Method, Share
from tensorherd.v1.state_pb2 import PlacedShard

Span = tuple[int, int]
Counts = tuple[int, ...]
TYPICAL_BATCH = 8
"""Tokens in the step of `PlacedShard.seconds`."""
STREAMING_SLACK = 2**26
"""Bytes that a shard leaves free once it pages anyway, so that its process does not push it over a small budget."""
STEP_SECONDS, SAMPLE_SECONDS, ANSWER_SECONDS = 6e-4, 1.5e-4, 2e-4
"""What Python takes: on every stage for a step, on the last for a token, and on the first for a token."""
EXCHANGE_SECONDS, LANE_SECONDS = 4e-4, 5e-5
"""And on a rank, for each other rank in an exchange: over a link, or over a lane, which takes the small sums."""
NCCL = Hop(3e-5, 1e10)
"""Between the GPUs of one host. It is an estimate."""
FEW_DEALS, LENGTHS = 10, 8


def transport(spec: DeploymentSpec, places: Sequence[Place]) -> str:
    if spec.transport != "auto":
        return spec.transport
    local = len({node for node, _ in places}) == 1 and all(device.startswith("cuda") for _, device in places)
    return "nccl" if local else "link"


class Ranks:
    """`heads` and `parts` are each rank's, of those of the profile's `Splitting`."""

    def __init__(self, kinds: Kinds, offers: Sequence[Offer], heads: Counts = (1,), parts: Counts = (1,)) -> None:
        self.offers, self.heads, self.parts, self._kinds, self._spec = offers, heads, parts, kinds, kinds.spec
        self.costs = [kinds.of(offer) for offer in offers]
        self.fractions = [(h / sum(heads), p / sum(parts)) for h, p in zip(heads, parts, strict=True)]

    @classmethod
    def like(cls, kinds: Kinds, offers: Sequence[Offer], shards: Sequence[PlacedShard]) -> "Ranks":
        heads = tuple(each.share.end_head - each.share.first_head or 1 for each in shards)
        return cls(kinds, offers, heads, tuple(each.share.end_part - each.share.first_part or 1 for each in shards))

    def memory(self, rank: int, kv_tokens: int) -> Table:
        """With nothing paged."""
        return self.costs[rank].memory(kv_tokens, len(self.offers) > 1).share(*self.fractions[rank])

    def paged(self, rank: int, kv_tokens: int) -> Table:
        """What stays on the disk: as little as will do, and no more than can."""
        costs, offer = self.costs[rank], self.offers[rank]
        over = self.memory(rank, kv_tokens) - offer.free_bytes
        most = np.minimum(costs.pageable.share(*self.fractions[rank]), offer.disk_bytes)
        wanted = np.ceil(over + costs.window + STREAMING_SLACK)
        return np.where((over > 0) & (most > costs.window), np.minimum(wanted, most), 0)

    def resident(self, rank: int, kv_tokens: int) -> Table:
        if self._spec.loading != "streaming":
            return self.memory(rank, kv_tokens)
        paged = self.paged(rank, kv_tokens)
        return self.memory(rank, kv_tokens) - paged + self.costs[rank].window * (paged > 0)

    def delays(self, kv_tokens: int) -> Table:
        """The seconds that a step waits for the disk, or infinity where the layers do not fit."""
        fits = (self.resident(rank, kv_tokens) <= offer.free_bytes for rank, offer in enumerate(self.offers))
        table = np.where(functools.reduce(np.logical_and, fits), 0.0, np.inf)
        for offer in self.offers if self._spec.towers else ():
            table[self._kinds.barred(offer)] = np.inf
        for rank, offer in enumerate(self.offers if self._spec.loading == "streaming" else ()):
            table = np.maximum(table, self.paged(rank, kv_tokens) / max(offer.disk_bandwidth, 1))
        return table

    def seconds(self, batch: float) -> Table:
        return spans(self.unit_seconds(batch)) + self.step_seconds

    @functools.cached_property
    def step_seconds(self) -> float:
        return STEP_SECONDS / self.offers[0].share + self._exchange(small=False).latency

    def unit_seconds(self, batch: float) -> ByUnit:
        """The ranks wait for the slowest after attention, and again after the rest of a layer."""
        attention, rest = [], []
        repeats = 1 if self._kinds.profile.method.decoding in (Method.FLAT, Method.NONE) else batch
        for offer, costs, (heads, parts) in zip(self.offers, self.costs, self.fractions, strict=True):
            read, operations, cache = costs.work(batch)
            products, slices = np.hypot(read / offer.bandwidth, operations / offer.flops), costs.slices
            attention.append((products * slices.by_heads + cache / offer.bandwidth) * heads)
            rest.append(
                products * (slices.whole + slices.by_parts * parts) + costs.layer_seconds * repeats / offer.share
            )
        total: ByUnit = functools.reduce(np.maximum, attention) + functools.reduce(np.maximum, rest)
        total[-2] += batch * ANSWER_SECONDS / self.offers[0].share
        total[-1] += batch * SAMPLE_SECONDS / self.offers[0].share
        if others := len(self.offers) - 1:
            copies = others if batch <= 2 else 2 * others / (others + 1)
            costs, summed = self.costs[0], not self._kinds.profile.splitting.gathered
            each = self._exchange(
                small=summed and batch * costs.exchanged_bytes[0] <= DIRECT_BYTES * costs.exchanges[0]
            )
            total += costs.exchanges * each.latency + costs.exchanged_bytes * (batch * copies / each.bandwidth)
        return total

    def placed(self, span: Span, kv_tokens: int) -> list[PlacedShard]:
        heads, parts = ([0, *itertools.accumulate(each)] for each in (self.heads, self.parts))
        shards, seconds = [], (self.seconds(TYPICAL_BATCH) + self.delays(kv_tokens))[span]
        for rank, offer in enumerate(self.offers):
            bounds = {"first_head": heads[rank], "end_head": heads[rank + 1]}
            bounds |= {"first_part": parts[rank], "end_part": parts[rank + 1]}
            shard = PlacedShard(
                id=secrets.token_hex(8),
                node=offer.node_id,
                device=offer.device,
                dtype=self.costs[rank].dtype,
                first_layer=span[0],
                end_layer=span[1],
                memory_bytes=int(self.resident(rank, kv_tokens)[span]),
                paged_bytes=int(self.paged(rank, kv_tokens)[span]) if self._spec.loading == "streaming" else 0,
                seconds=seconds,
                share=Share(rank=rank, ranks=len(self.offers), **bounds) if len(self.offers) > 1 else None,
            )
            shards.append(shard)
        return shards

    def _exchange(self, *, small: bool) -> Hop:
        way, farthest = self._between
        own = 0 if farthest is NCCL else LANE_SECONDS if small and way == "link" else EXCHANGE_SECONDS
        return Hop(
            farthest.latency + own * (len(self.offers) - 1) / min(o.share for o in self.offers), farthest.bandwidth
        )

    @functools.cached_property
    def _between(self) -> tuple[str, Hop]:
        way = transport(self._spec, places := [offer.place for offer in self.offers])
        hops = [hop(*pair) for pair in itertools.combinations(self.offers, 2)] or [Hop(0, math.inf)]
        if way == "nccl" and places[1:] and len({node for node, _ in places}) == 1:
            return way, NCCL
        return way, Hop(max(each.latency for each in hops), min(each.bandwidth for each in hops))


def deal(total: int, speeds: ArrayLike, most: ArrayLike = math.inf) -> Counts:
    """Whole numbers from 1 to `most`, with which the last to finish does so soonest."""
    counts = np.arange(1, total + 1)
    finish = np.where(counts > np.reshape(most, (-1, 1)), np.inf, counts / np.reshape(speeds, (-1, 1)))
    finish[:, 0] = 0
    earliest = np.argsort(finish, axis=None, kind="stable")[:total]
    return tuple(np.bincount(earliest // total, minlength=len(finish)).tolist())


def _speeds(offers: Sequence[Offer], batch: float) -> list[float]:
    return [1 / math.hypot(1 / offer.bandwidth, batch / offer.flops) for offer in offers]


def _dealt(kinds: Kinds, offers: Sequence[Offer], weights: Sequence[float]) -> Ranks:
    if len(offers) == 1:
        return Ranks(kinds, offers)
    splitting = kinds.profile.splitting
    return Ranks(kinds, offers, deal(splitting.heads, weights), deal(splitting.parts, weights))


def by_speed(kinds: Kinds, offers: Sequence[Offer], batch: float) -> Ranks:
    return _dealt(kinds, offers, _speeds(offers, batch))


def by_memory(kinds: Kinds, offers: Sequence[Offer]) -> Ranks:
    return _dealt(kinds, offers, [offer.free_bytes + 1 for offer in offers])


def compromises(kinds: Kinds, quickest: Ranks, batch: float, kv_tokens: int) -> Iterator[Ranks]:
    """For runs of layers that do not fit when they are shared by speed, the fastest shares with which they do."""
    offers, splitting, layers = quickest.offers, kinds.profile.splitting, len(kinds.profile.layers)
    deals = {quickest.heads, by_memory(kinds, offers).heads}
    if math.comb(splitting.heads - 1, len(offers) - 1) <= FEW_DEALS:
        inner = itertools.combinations(range(1, splitting.heads), len(offers) - 1)
        deals = {tuple(np.diff([0, *each, splitting.heads]).tolist()) for each in inner}
    lengths = {math.ceil(layers * (step + 1) / LENGTHS) for step in range(LENGTHS)}
    runs = {(first, first + each) for each in lengths for first in (0, min(1, layers - each), layers - each)}
    delays, free = quickest.delays(kv_tokens), np.array([offer.free_bytes for offer in offers])
    memory, speeds, found = [each.memory(kv_tokens, True) for each in quickest.costs], _speeds(offers, batch), set()
    for span in (span for span in runs if delays[span]):
        whole, by_heads, by_parts = np.array([[m.whole[span], m.by_heads[span], m.by_parts[span]] for m in memory]).T
        for heads in deals:
            room = free - whole - by_heads * heads / splitting.heads
            most = room * splitting.parts // np.maximum(by_parts, 1)
            if most.min() >= 1 and most.sum() >= splitting.parts:
                found.add((heads, deal(splitting.parts, speeds, most)))
    return (Ranks(kinds, offers, *shares) for shares in sorted(found))
