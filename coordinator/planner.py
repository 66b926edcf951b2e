"""Cuts a model over devices. A pure function of a profile, a spec and what the devices offer.

On given devices, the cut makes the slowest stage as fast as memory allows, since every stage has a step in flight.
Among sets of devices, the one that takes a token through all its stages soonest wins.
"""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorherd.coordinator.costs import Costs, Offer, Table
from tensorherd.coordinator.state import context_for
from tensorherd.errors import DoesNotFit, InvalidRequest
from tensorherd.specs import PAGE_TOKENS, DeploymentSpec
from tensorherd.units import format_size
from tensorherd.v1.model_pb2 import ModelProfile
from tensorherd.v1.state_pb2 import PlacedShard, Placement

RESERVE = 0.1
"""The share of each device's budget that no plan may use."""
HOP_SECONDS = 0.001
TIE = 0.1
"""Layouts within this share of the fastest are as fast as measurement can tell, and the one on fewest hosts wins."""
MOST_CONTEXTS = 4
EXHAUSTIVE_DEVICES = 4


@dataclass(frozen=True)
class Stage:
    offer: Offer
    first: int
    end: int


def cheapest_cut(tables: Sequence[Table], combine: Callable[[Table, Table], Table]) -> tuple[float, list[int]]:
    """The least combined cost of giving each table a run of one or more layers, and the boundaries that achieve it."""
    size = len(tables[0])
    empty = np.tri(size, dtype=bool)
    best, choices = np.where(np.arange(size) == 0, 0.0, np.inf), []
    for table in tables:
        totals = np.where(empty, np.inf, combine(best[:, None], table))
        choices.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    bounds = [size - 1]
    for choice in reversed(choices):
        bounds.append(int(choice[bounds[-1]]))
    return float(best[-1]), bounds[::-1]


def placed(offer: Offer, costs: Costs, span: tuple[int, int], kv_tokens: int) -> PlacedShard:
    return PlacedShard(
        id=secrets.token_hex(8),
        node=offer.node_id,
        device=offer.device,
        dtype=costs.dtype,
        first_layer=span[0],
        end_layer=span[1],
        memory_bytes=int(costs.memory(kv_tokens)[span]),
        seconds=costs.seconds(offer)[span],
    )


def plan(profile: ModelProfile, spec: DeploymentSpec, offers: Sequence[Offer]) -> Placement:
    """Return the fastest placement that fits, or raise `DoesNotFit` with the shortfall."""
    if spec.stages and spec.stages > len(profile.layers):
        raise InvalidRequest(f"{spec.name} has {len(profile.layers)} layers, which cannot make {spec.stages} stages")
    if context_for(spec, profile) > profile.max_context:
        raise InvalidRequest(
            f"max_context is {spec.max_context}, but the most for {spec.model} is {profile.max_context}"
        )
    if len(offers) < (spec.stages or 1):
        if not offers:
            raise DoesNotFit(f"no worker is available for {spec.name}; start one with `tensorherd worker --join TOKEN`")
        have = ", ".join(map(str, offers))
        raise DoesNotFit(
            f"{spec.name} needs a device for each of {spec.stages or 1} stages; available: {have}. Add a worker."
        )
    return _Search(profile, spec, offers).best()


class _Search:
    def __init__(self, profile: ModelProfile, spec: DeploymentSpec, offers: Sequence[Offer]) -> None:
        self._spec, self._layers = spec, len(profile.layers)
        self._context = context_for(spec, profile)
        self._least_kv = spec.kv_tokens or self._context
        kinds = {on_cpu: Costs(profile, spec, on_cpu) for on_cpu in {offer.device == "cpu" for offer in offers}}
        self._costs = {offer: kinds[offer.device == "cpu"] for offer in offers}
        self._memory = {offer: costs.memory(self._least_kv) for offer, costs in self._costs.items()}
        self._seconds = {
            offer: np.where(self._memory[offer] <= offer.free_bytes, costs.seconds(offer), np.inf)
            for offer, costs in self._costs.items()
        }
        self._fastest = sorted(offers, key=lambda offer: self._costs[offer].seconds(offer)[0, -1])
        self._counts = [spec.stages] if spec.stages else range(1, min(len(offers), self._layers) + 1)

    def best(self) -> Placement:
        layouts: list[tuple[float, list[Stage]]] = []
        for count in self._counts:
            for order in self._orders(count):
                if self._may_improve(order, layouts) and (stages := self._balanced(order)):
                    seconds = sum(self._seconds[stage.offer][stage.first, stage.end] for stage in stages)
                    layouts.append((seconds + HOP_SECONDS * count * (count > 1), stages))
        if not layouts:
            raise self._shortfall()
        limit = min(seconds for seconds, _ in layouts) * (1 + TIE)
        _, stages = min(
            (layout for layout in layouts if layout[0] <= limit),
            key=lambda layout: (len({stage.offer.node_id for stage in layout[1]}), len(layout[1]), layout[0]),
        )
        kv_tokens = self._kv_tokens(stages)
        shards = [placed(each.offer, self._costs[each.offer], (each.first, each.end), kv_tokens) for each in stages]
        return Placement(id=secrets.token_hex(4), shards=shards, kv_tokens=kv_tokens)

    def _orders(self, count: int) -> Iterator[tuple[Offer, ...]]:
        """In a large cluster, only the roomiest devices among the fastest few, for several meanings of "few"."""
        if len(self._fastest) <= EXHAUSTIVE_DEVICES:
            yield from itertools.permutations(self._fastest, count)
            return
        pools = {int(size) for size in np.geomspace(count, len(self._fastest) + 0.5, 8).round(3)}
        for first, *others in dict.fromkeys(
            tuple(sorted(self._fastest[:pool], key=lambda offer: -offer.free_bytes)[:count]) for pool in sorted(pools)
        ):
            # The two ends also hold the embedding and the head.
            yield (*others, first)

    def _may_improve(self, order: Sequence[Offer], layouts: Sequence[tuple[float, list[Stage]]]) -> bool:
        """Cheap bounds, which spare most cuts in a large cluster."""
        if sum(offer.free_bytes for offer in order) < min(self._memory[offer][0, -1] for offer in order):
            return False
        fewest = min((len(stages) for _, stages in layouts), default=len(order))
        return len(order) <= max(2 * fewest, fewest + EXHAUSTIVE_DEVICES)

    def _balanced(self, order: Sequence[Offer]) -> list[Stage]:
        tables = [self._seconds[offer] for offer in order]
        slowest, _ = cheapest_cut(tables, np.maximum)
        if np.isinf(slowest):
            return []
        _, bounds = cheapest_cut([np.where(table <= slowest, table**2, np.inf) for table in tables], np.add)
        return [Stage(offer, *span) for offer, span in zip(order, itertools.pairwise(bounds), strict=True)]

    def _kv_tokens(self, stages: Sequence[Stage]) -> int:
        """By default the cache grows into half of the memory left, so that later deployments still find room."""
        tokens = self._spec.kv_tokens or self._context * min(MOST_CONTEXTS, self._spec.max_batch)
        for stage in stages:
            if each := self._costs[stage.offer].kv_a_token[stage.first, stage.end]:
                left = stage.offer.free_bytes - self._memory[stage.offer][stage.first, stage.end]
                tokens = min(tokens, self._least_kv + int(left / 2 / each) // PAGE_TOKENS * PAGE_TOKENS)
        return tokens

    def _shortfall(self) -> DoesNotFit:
        roomiest = sorted(self._fastest, key=lambda offer: -offer.free_bytes)
        missing = min(
            cheapest_cut([np.maximum(self._memory[each] - each.free_bytes, 0) for each in roomiest[:count]], np.add)[0]
            for count in self._counts
        )
        costs = self._costs[roomiest[0]]
        whole = self._memory[roomiest[0]][0, -1]
        weights, working = costs.weights[0, -1], costs.working[0, -1]
        lever = "--kv-tokens" if self._least_kv > self._context else "--max-context"
        free = ", ".join(f"{offer} has {format_size(offer.free_bytes)}" for offer in roomiest[:8])
        return DoesNotFit(
            f"{self._spec.name} needs {format_size(whole)} ({format_size(weights)} weights, "
            f"{format_size(whole - weights - working)} KV for {self._least_kv} tokens, "
            f"{format_size(working)} activations); "
            f"{free}{', ...' * (len(roomiest) > 8)} free after the {RESERVE:.0%} reserve. "
            f"The best cut is {format_size(missing)} short. Add a worker, or lower {lever}."
        )
