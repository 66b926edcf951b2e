"""Finds what the cluster has free, and plans a deployment's missing replicas into it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from tensorherd.coordinator.costs import Offer
from tensorherd.coordinator.planner import RESERVE, plan
from tensorherd.coordinator.state import ClusterState, Node, context_for
from tensorherd.errors import DoesNotFit
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import ModelProfile
from tensorherd.v1.state_pb2 import PlacedShard, Placement

NOISE = 1.25
PROCESS_BYTES = 400 * 2**20
"""What a shard takes beyond its budget: Python's objects and the tokenizer, or a GPU's context."""


def planned_bytes(shards: Iterable[PlacedShard]) -> Counter[tuple[str, str]]:
    """By node id and device."""
    totals = Counter[tuple[str, str]]()
    for shard in shards:
        totals[shard.node, shard.device] += shard.memory_bytes
    return totals


def offers(state: ClusterState, nodes: Iterable[Node], replaced: Collection[PlacedShard]) -> list[Offer]:
    """The memory of the `replaced` counts as free, since they stop before their successors start."""
    planned = planned_bytes(shard for shard in state.placed_shards() if shard.id not in state.crowded)
    freed = planned_bytes(shard for shard in replaced if shard.id not in state.crowded)
    devices = [(node, device) for node in nodes for device in node.heartbeat.devices]
    alike = defaultdict(list)
    for _, device in devices:
        alike[device.description].append(device)
    found = []
    for node, device in devices:
        key, twins = (node.record.id, device.name), alike[device.description]
        available = device.available_bytes - PROCESS_BYTES
        free = min(device.memory_bytes * (1 - RESERVE) - planned[key], available) + freed[key]
        bandwidth = _settled(device.bandwidth, (each.bandwidth for each in twins))
        flops = _settled(device.flops, (each.flops for each in twins))
        found.append(Offer(key[0], node.record.name, device.name, max(int(free), 0), bandwidth, flops))
    return found


def _settled(speed: float, twins: Iterable[float]) -> float:
    """Noise only ever slows a measurement, so a device is as fast as the same hardware that measured a little more."""
    return max(each for each in twins if each <= speed * NOISE)


def place_replicas(
    profile: ModelProfile, spec: DeploymentSpec, free: Sequence[Offer], kept: Sequence[Placement]
) -> list[Placement]:
    """Return `kept` and the new ones. Caches stay at their least if larger ones would crowd out a replica."""
    try:
        return _place(profile, spec, free, kept)
    except DoesNotFit:
        least = spec.model_copy(update={"kv_tokens": spec.kv_tokens or context_for(spec, profile)})
        if spec.replicas == 1 or least == spec:
            raise
        return _place(profile, least, free, kept)


def _place(
    profile: ModelProfile, spec: DeploymentSpec, free: Sequence[Offer], kept: Sequence[Placement]
) -> list[Placement]:
    """A replica shares a device with another only if it must."""
    placements = list(kept)
    while len(placements) < spec.replicas:
        taken = planned_bytes(shard for placement in placements for shard in placement.shards)
        try:
            placement = plan(profile, spec, [offer for offer in free if (offer.node_id, offer.device) not in taken])
        except DoesNotFit:
            if not placements:
                raise
            try:
                placement = plan(profile, spec, free)
            except DoesNotFit as error:
                raise DoesNotFit(f"{len(placements)} of {spec.replicas} replicas fit. For one more: {error}") from None
        used = planned_bytes(placement.shards)
        free = [replace(offer, free_bytes=offer.free_bytes - used[offer.node_id, offer.device]) for offer in free]
        placements.append(placement)
    return placements
