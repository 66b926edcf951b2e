"""Plans a deployment's missing replicas, on hosts of their own where it can."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorherd.coordinator.planning.offers import Offer, planned_bytes
from tensorherd.coordinator.planning.search import plan
from tensorherd.coordinator.state import context_for
from tensorherd.errors import DoesNotFit
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import ModelProfile
from tensorherd.v1.state_pb2 import Placement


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


def remaining(free: Sequence[Offer], placement: Placement) -> list[Offer]:
    used, paged = planned_bytes(placement.shards), {(s.node, s.device): s.paged_bytes for s in placement.shards}
    return [
        replace(
            offer,
            free_bytes=offer.free_bytes - used[offer.place],
            disk_bytes=offer.disk_bytes - paged.get(offer.place, 0),
            shards=offer.shards + (offer.place in used),
        )
        for offer in free
    ]


def _place(
    profile: ModelProfile, spec: DeploymentSpec, free: Sequence[Offer], kept: Sequence[Placement]
) -> list[Placement]:
    placements = list(kept)
    while len(placements) < spec.replicas:
        for offers, most_hosts in dict.fromkeys(_choices(free, placements, spec.replicas - len(placements))):
            try:
                placements.append(plan(profile, spec, offers, most_hosts))
                break
            except DoesNotFit as error:
                lack = str(error)
        else:
            raise DoesNotFit(
                f"{len(placements)} of {spec.replicas} replicas fit. For one more: {lack}" if placements else lack
            )
        free = remaining(free, placements[-1])
    return placements


def _choices(free: Sequence[Offer], others: Sequence[Placement], left: int) -> Iterator[tuple[tuple[Offer, ...], int]]:
    """Devices, and the most hosts to take: first its part of the hosts that no replica has, and in the end anything."""
    taken = planned_bytes(shard for placement in others for shard in placement.shards)
    hosts = {node for node, _ in taken}
    apart = tuple(offer for offer in free if offer.node_id not in hosts)
    if left > 1:
        yield apart, max(len({offer.node_id for offer in apart}) // left, 1)
    yield apart, 0
    yield tuple(offer for offer in free if offer.place not in taken), 0
    yield tuple(free), 0
