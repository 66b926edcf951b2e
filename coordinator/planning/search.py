"""Finds the devices, their order, the tensor degree and the cut that best meet a deployment's goal.

For the ranks of a stage there is a table of the time that each run of layers takes, infinite where that does not fit.
For an order of stages, dynamic programming over those tables gives the best cut. Orders are tried by a cheap estimate,
best first, until none can win: all of them up to five devices, a beam of neighbours up to sixteen, and prefixes of a
few rankings beyond.
"""

import bisect
import contextlib
import functools
import itertools
import math
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tensorherd.coordinator.defaults import context_for, least_kv_tokens
from tensorherd.coordinator.planning import orders
from tensorherd.coordinator.planning.costs import Kinds, Table
from tensorherd.coordinator.planning.cutting import Cutting, cheapest_cut, evened, fastest_cut, no_layers, timed
from tensorherd.coordinator.planning.offers import RESERVE, Offer
from tensorherd.coordinator.planning.policies import find_placement, ranked
from tensorherd.coordinator.planning.prediction import Pipeline, goal_streams, predict
from tensorherd.coordinator.planning.ranks import Ranks, Span, by_memory, by_speed, compromises
from tensorherd.coordinator.planning.shapes import Group, Order, Shape
from tensorherd.errors import DoesNotFit
from tensorherd.sizes import PAGE_TOKENS
from tensorherd.specs import DeploymentSpec
from tensorherd.units import format_size
from tensorherd.v1.model_pb2 import ModelProfile
from tensorherd.v1.state_pb2 import Placement

MOST_CONTEXTS = 4
DEVICE_COST, SHARD_COST = 0.002, 0.0001
"""The share by which a layout must be faster to be worth another device, or one that has another shard."""
THOROUGH_DEVICES, BEAM = 16, 24
"""Up to so many devices, shares are fitted to memory, and the best few orders are improved step by step."""
WORK = 12000
"""Tables of few layers that one search may use, once it has found any layout."""
SLACK = 1.03
"""An estimate may be this much too slow."""


def plan(
    profile: ModelProfile, spec: DeploymentSpec, offers: Sequence[Offer], most_hosts: int = 0, most_devices: int = 0
) -> Placement:
    """Return the best placement that fits, or raise `DoesNotFit` with the shortfall."""
    kinds, streams = Kinds(profile, spec), goal_streams(spec)
    shape = Shape(kinds, offers, most_hosts, most_devices)
    found = [_Search(kinds, shape, offers).placement()]
    if len(offers) > THOROUGH_DEVICES and spec.placement == "auto" and not shape.cuts:
        # Or a slow host more would end the thorough search over the others.
        near, far = orders.near_and_far(sorted(offers, key=lambda offer: -offer.bandwidth)[: 4 * THOROUGH_DEVICES])
        with contextlib.suppress(DoesNotFit):
            found.insert(0, plan(profile, spec, (near + far)[:THOROUGH_DEVICES], most_hosts, most_devices))
    if len(found) == 1:
        return found[0]
    return min(found, key=lambda each: predict(kinds, each, offers, streams).token_seconds)


class _Search:
    def __init__(self, kinds: Kinds, shape: Shape, offers: Sequence[Offer]) -> None:
        self._kinds, self._shape, self._offers, self._spec = kinds, shape, offers, kinds.spec
        self._layers, self._streams = len(kinds.profile.layers), goal_streams(kinds.spec)
        self._context = context_for(kinds.spec, kinds.profile)
        self._least_kv = least_kv_tokens(kinds.spec, kinds.profile)
        self._thorough = len(offers) <= THOROUGH_DEVICES
        self._quickest = functools.cache(lambda group: by_speed(kinds, group, self._streams))
        self._whole = functools.cache(lambda group, batch: float(self._quickest(group).unit_seconds(batch).sum()))
        self._needed, self._options = functools.cache(self._find_needed), functools.cache(self._find_options)
        self._table = functools.lru_cache(256)(self._find_table)
        self._tried: set[Order] = set()
        self._work = 0.0
        self._climbs = self._thorough and len(shape.open) > orders.EXHAUSTIVE_DEVICES
        self._best: list[tuple[float, Order, Cutting]] = []
        """The best first. Several are kept only to climb from."""

    def placement(self) -> Placement:
        shape = self._shape
        if policy := find_placement(self._spec.placement):
            self._follow(ranked(shape.open, policy))
        else:
            self._search()
        if not self._best:
            raise self._shortfall()
        order, cutting = shape.completed(self._best[0][1]), self._best[0][2]
        pipeline = self._pipeline(order)
        if not shape.cuts:
            tables = [self._table(group, pipeline.batch) for group in order]
            cutting = evened(tables, pipeline, cutting, asked=self._spec.stages is not None)
        spans = itertools.pairwise(cutting.bounds)
        stages = [(self._chosen(group, pipeline.batch, span), span) for group, span in zip(order, spans, strict=True)]
        kv_tokens = self._kv_tokens(stages)
        shards = [shard for ranks, span in stages for shard in ranks.placed(span, kv_tokens)]
        return Placement(id=secrets.token_hex(4), shards=shards, kv_tokens=kv_tokens)

    def _follow(self, ranking: list[Offer]) -> None:
        """The fewest from the top that fit. Failing that, without the device that is likeliest to be in the way."""
        [degree] = self._shape.degrees
        while counts := [count for count in self._shape.counts(degree) if count * degree <= len(ranking)]:
            for count in counts:
                self._consider([order := orders.grouped(ranking, degree, count)])
                if self._best:
                    return
            if not (top := ranking[: counts[-1] * degree]):
                return
            devices, room = Counter[str](), Counter[str]()
            if not self._shape.allows(self._shape.completed(order)):  # It has too many hosts, so the least goes first.
                for offer in ranking:
                    devices[offer.node_id] += 1
                    room[offer.node_id] += offer.free_bytes
            ranking.remove(min(top, key=lambda offer: (devices[offer.node_id], room[offer.node_id], offer.free_bytes)))

    def _search(self) -> None:
        needed = 0 if self._shape.cuts else min(map(self._needed, self._offers))
        self._consider(orders.first_orders(self._shape, lambda offer: self._whole((offer,), self._streams), needed))
        if self._spec.towers:
            self._consider(orders.by_towers(self._kinds, self._shape))
        climbed: set[Order] = set()
        while self._climbs and self._work <= WORK and (left := [o for _, o, _ in self._best if o not in climbed]):
            climbed.add(left[0])
            self._consider(orders.neighbours(self._shape, left[0]))

    def _consider(self, candidates: Iterable[Order]) -> None:
        """The most promising first, until none can win."""
        fresh = [order for order in dict.fromkeys(candidates) if order not in self._tried]
        self._tried.update(fresh)
        if self._climbs:
            self._work += len(fresh)
        kept, limit = (BEAM, self._work + WORK / 8) if self._climbs else (1, WORK)
        estimates = [(self._estimate(self._shape.completed(order)), order) for order in fresh]
        for estimate, chosen in sorted(estimates, key=lambda each: each[0]):
            beaten = len(self._best) == kept and estimate > SLACK * self._best[-1][0]
            if math.isinf(estimate) or beaten or (self._best and self._work > limit):
                return
            order = self._shape.completed(chosen)
            pipeline, cuts = self._pipeline(order), self._shape.cuts
            tables = [self._table(group, pipeline.batch) for group in order]
            found = timed(tables, pipeline, [0, *(cut.end for cut in cuts)]) if cuts else fastest_cut(tables, pipeline)
            self._spend(len(tables) * (1 if pipeline.steps == 1 else 3))
            if found and math.isfinite(found.token_seconds):
                bisect.insort(self._best, (found.token_seconds * _handicap(order), chosen, found), key=lambda it: it[0])
                del self._best[kept:]

    def _estimate(self, order: Order) -> float:
        """As if layers could be cut anywhere, and a stage's memory were one."""
        mixed = any(len({self._kinds.of(offer).dtype for offer in group}) > 1 for group in order)
        if mixed or not self._shape.allows(order):
            return math.inf
        pipeline = self._pipeline(order)
        stages = sorted((self._whole(group, pipeline.batch), self._capacity(group)) for group in order)
        if sum(capacity for _, capacity in stages) < 1:
            return math.inf
        left, total = 1.0, sum(self._quickest(group).step_seconds for group in order)
        for seconds, capacity in stages:  # The head is much work for its memory, and one stage can have it.
            share = min(left, capacity + (self._head_share if left == 1 else 0))
            left, total = left - share, total + share * seconds
        return pipeline.token_seconds(1 / sum(1 / seconds for seconds, _ in stages), total) * _handicap(order)

    @functools.cached_property
    def _head_share(self) -> float:
        seconds = self._quickest((self._offers[0],)).unit_seconds(1)
        return float(seconds[-2:].sum() / seconds.sum())

    def _find_needed(self, offer: Offer) -> float:
        """For the layers alone, on devices like this one."""
        costs = self._kinds.of(offer)
        return 1 if self._spec.loading == "streaming" else costs.layer_bytes(self._least_kv)

    def _capacity(self, group: Group) -> float:
        return sum(offer.free_bytes / self._needed(offer) for offer in group)

    def _pipeline(self, order: Order) -> Pipeline:
        return Pipeline(self._kinds, [group[0] for group in order], self._streams)

    def _spend(self, tables: float) -> None:
        self._work += tables * (1 + (self._layers / 100) ** 2)

    def _find_options(self, group: Group) -> list[tuple[Ranks, Table]]:
        """Ways to share a stage, each with its `delays`."""
        found = [(quickest := self._quickest(group), quickest.delays(self._least_kv))]
        if len(group) > 1 and found[0][1][0, -1]:
            others = [by_memory(self._kinds, group)]
            others += compromises(self._kinds, quickest, self._streams, self._least_kv) if self._thorough else ()
            found += [(ranks, ranks.delays(self._least_kv)) for ranks in others]
        self._spend(len(found) * len(group))
        return [(ranks, delays + no_layers(self._layers + 1)) for ranks, delays in found]

    def _find_table(self, group: Group, batch: float) -> Table:
        self._spend(len(options := self._options(group)) * (1 + len(group) / 2))
        return functools.reduce(np.minimum, (ranks.seconds(batch) + delays for ranks, delays in options))

    def _chosen(self, group: Group, batch: float, span: Span) -> Ranks:
        return min(self._options(group), key=lambda each: each[0].seconds(batch)[span] + each[1][span])[0]

    def _kv_tokens(self, stages: Sequence[tuple[Ranks, Span]]) -> int:
        """By default the cache grows into half of the memory left, so that later deployments still find room."""
        tokens = self._spec.kv_tokens or self._context * min(MOST_CONTEXTS, self._spec.max_batch)
        for ranks, span in stages:
            for rank, offer in enumerate(ranks.offers):
                least, more = (ranks.memory(rank, self._least_kv + extra)[span] for extra in (0, PAGE_TOKENS))
                if more > least:
                    pages = max(offer.free_bytes - least, 0) / 2 // (more - least)
                    tokens = min(tokens, self._least_kv + int(pages) * PAGE_TOKENS)
        return tokens

    def _missing(self, order: Order) -> float:
        tables = []
        for ranks in (by_memory(self._kinds, group) for group in order):
            over = (ranks.resident(rank, self._least_kv) - offer.free_bytes for rank, offer in enumerate(ranks.offers))
            tables.append(no_layers(self._layers + 1) + sum(np.maximum(each, 0) for each in over))
        if cuts := self._shape.cuts:
            return float(sum(table[cut.first, cut.end] for table, cut in zip(tables, cuts, strict=True)))
        return cheapest_cut(tables, np.add)[0]

    def _shortfall(self) -> DoesNotFit:
        spec, shape, degree = self._spec, self._shape, self._shape.degrees[0]
        roomiest = sorted(self._offers, key=lambda offer: -offer.free_bytes)
        open_ = [offer for offer in roomiest if offer in shape.open]
        tried = [shape.completed(orders.grouped(open_, degree, n)) for n in orders.sampled(shape.counts(degree))]
        if not (missing := min(map(self._missing, list(filter(shape.allows, tried)) or tried))):
            return DoesNotFit(f"{spec.name} has the memory, but {self._obstacle(tried)}")
        costs = self._kinds.of(roomiest[0])
        weights, kv = (each.share(1, 1)[0, -1] for each in (costs.weights, costs.kv(self._least_kv)))
        working = costs.working(degree > 1)[0, -1]
        lever = "--kv-tokens" if self._least_kv > self._context else "--max-context"
        free = ", ".join(f"{offer} has {format_size(offer.free_bytes)}" for offer in roomiest[:8])
        limits = "".join(
            f" within --{key.replace('_', '-')}" for key in ("max_devices", "max_hosts") if getattr(spec, key)
        )
        others = "; --quantize or --loading streaming may do too"
        if spec.loading == "streaming":
            others = ", or free some disk" if sum(offer.disk_bytes for offer in roomiest) < weights else ""
        return DoesNotFit(
            f"{spec.name} needs {format_size(weights + kv + working)} ({format_size(weights)} weights, "
            f"{format_size(kv)} KV for {self._least_kv} tokens, {format_size(working)} activations); "
            f"{free}{', ...' if len(roomiest) > 8 else ''} free after the {RESERVE:.0%} reserve. "
            f"The best cut{limits} is {format_size(missing)} short. Add a worker, or lower {lever}{others}."
        )

    def _obstacle(self, tried: Sequence[Order]) -> str:
        if not any(map(self._shape.allows, tried)):
            return "its shards need more hosts than --max-hosts"
        if self._spec.towers:
            return "no layout gives each tower the devices that its constraints allow"
        if self._spec.placement != "auto":
            return f"not on the devices that the placement {self._spec.placement} ranks first"
        return "the ranks of a stage must compute in one precision; give --dtype"


def _handicap(order: Order) -> float:
    return 1 + sum(DEVICE_COST + SHARD_COST * min(offer.shards, 10) for group in order for offer in group)
