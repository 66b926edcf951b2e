"""Plans a deployment's missing replicas, on hosts of their own where that is not much slower."""

import contextlib
import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorherd.coordinator.defaults import least_kv_tokens
from tensorherd.coordinator.placements import bytes_by_place
from tensorherd.coordinator.planning.costs import Kinds
from tensorherd.coordinator.planning.offers import Offer
from tensorherd.coordinator.planning.prediction import goal_streams, predict, shared_between
from tensorherd.coordinator.planning.search import plan
from tensorherd.errors import DoesNotFit
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import ModelProfile
from tensorherd.v1.state_pb2 import Placement

SLOWER = 2
"""How many times slower a replica may be, for the sake of sharing less."""


class _Own(enum.Enum):
    """What each replica has to itself, if it can."""

    HOSTS = enum.auto()
    DEVICES = enum.auto()
    NOTHING = enum.auto()


def place_replicas(
    profile: ModelProfile, spec: DeploymentSpec, free: Sequence[Offer], kept: Sequence[Placement]
) -> list[Placement]:
    """Return `kept` and the new ones. Caches stay at their least if larger ones would crowd out a replica."""
    least = spec.model_copy(update={"kv_tokens": least_kv_tokens(spec, profile)})
    preferred = [offer for offer in free if offer.kind == spec.prefer_device]
    specs = [spec, least] if spec.replicas > 1 else [spec]
    *first_tries, _ = itertools.product([preferred, free] if preferred else [free], specs)
    for offers, each in first_tries:
        with contextlib.suppress(DoesNotFit):
            return _best(profile, each, offers, kept)
    return _best(profile, specs[-1], free, kept)


def remaining(free: Sequence[Offer], placement: Placement) -> list[Offer]:
    used, paged = bytes_by_place(placement.shards), {(s.node, s.device): s.paged_bytes for s in placement.shards}
    return [
        replace(
            offer,
            free_bytes=offer.free_bytes - used[offer.place],
            disk_bytes=offer.disk_bytes - paged.get(offer.place, 0),
            shards=offer.shards + (offer.place in used),
        )
        for offer in free
    ]


def _best(
    profile: ModelProfile, spec: DeploymentSpec, free: Sequence[Offer], kept: Sequence[Placement]
) -> list[Placement]:
    if spec.replicas == 1 or spec.placement != "auto":
        return _place(profile, spec, free, kept, _Own.HOSTS)
    kinds, found, lack = Kinds(profile, spec), [], DoesNotFit()
    for own in _Own:
        try:
            placements = _place(profile, spec, free, kept, own)
        except DoesNotFit as error:
            lack = error
            continue
        shared = shared_between(placements, free)
        seconds = [predict(kinds, each, shared, goal_streams(spec)).token_seconds for each in placements[len(kept) :]]
        found.append((max(seconds, default=0), placements))
        if not kept and found[0][0] <= 1.1 * min(seconds):  # Alike, so none was left with a slow host.
            break
    if not found:
        raise lack
    return next(placements for seconds, placements in found if seconds <= SLOWER * min(each for each, _ in found))


def _place(
    profile: ModelProfile, spec: DeploymentSpec, free: Sequence[Offer], kept: Sequence[Placement], own: _Own
) -> list[Placement]:
    placements, lack = list(kept), ""
    while (left := spec.replicas - len(placements)) > 0:
        for offers, most_hosts, most_devices in dict.fromkeys(_choices(free, placements, left, own)):
            try:
                placements.append(plan(profile, spec, offers, most_hosts, most_devices))
                break
            except DoesNotFit as error:
                lack = str(error)
        else:
            raise DoesNotFit(
                f"{len(placements)} of {spec.replicas} replicas fit. For one more: {lack}" if placements else lack
            )
        free = remaining(free, placements[-1])
    return placements


def _choices(
    free: Sequence[Offer], others: Sequence[Placement], left: int, own: _Own
) -> Iterator[tuple[tuple[Offer, ...], int, int]]:
    """Devices, with the most hosts and devices to take, or 0: first its part of what no replica has, then anything."""
    taken = bytes_by_place(shard for placement in others for shard in placement.shards)
    hosts = {node for node, _ in taken}
    if own is _Own.HOSTS:
        apart = tuple(offer for offer in free if offer.node_id not in hosts)
        count = len({offer.node_id for offer in _useful(apart, left)})
        yield apart, _part(count, left), _part(len(_useful(apart, left)), left) if count < left else 0
        yield apart, 0, 0
    if own is not _Own.NOTHING:
        unused = tuple(offer for offer in free if offer.place not in taken)
        yield unused, 0, _part(len(_useful(unused, left)), left)
        yield unused, 0, 0
    yield tuple(free), 0, 0


def _part(count: int, left: int) -> int:
    return max(count // left, 1) if left > 1 else 0


def _useful(offers: Sequence[Offer], left: int) -> list[Offer]:
    """A very slow device is no reason for one replica to take more of the others."""
    speeds = sorted((offer.bandwidth for offer in offers), reverse=True)[:left]
    return [offer for offer in offers if offer.bandwidth * 2 * SLOWER >= speeds[-1]]
