"""What each device has free, how fast it is, and how far it is from the others."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorherd.coordinator.placements import Place, bytes_by_place
from tensorherd.coordinator.state import ClusterState, Node
from tensorherd.v1.node_pb2 import Path
from tensorherd.v1.state_pb2 import PlacedShard

RESERVE = 0.1
"""The share of each device's budget that no plan may use."""
PROCESS_BYTES = 400 * 2**20
"""What a shard takes beyond its budget: Python's objects and the tokenizer, or a GPU's context."""
NOISE = 1.4


@dataclass(frozen=True, eq=False)
class Offer:
    """A device that a plan may use."""

    node_id: str
    node_name: str
    device: str
    free_bytes: int
    bandwidth: float
    """Bytes of weights a second."""
    flops: float
    share: float = 1
    """Of a CPU's time, which the two speeds include."""
    burst: float = 0
    """Seconds for which a quota lets it run at full speed."""
    dtypes: Sequence[str] = ()
    zone: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    load: float = 0
    """The share of the host's CPU time in use."""
    shards: int = 0
    """Those that are placed on it."""
    disk_bytes: int = 0
    disk_bandwidth: float = 0
    paths: Mapping[str, Path] = field(default_factory=dict)
    """By the id of the other node."""

    @property
    def place(self) -> Place:
        return self.node_id, self.device

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    def __str__(self) -> str:
        return self.node_name if self.device == "cpu" else f"{self.node_name}'s {self.device}"


class Hop(NamedTuple):
    latency: float
    bandwidth: float

    def seconds(self, size: float = 2**16) -> float:
        return self.latency + size / self.bandwidth


WITHIN_HOST, UNMEASURED, UNMEASURED_ZONES = Hop(1.5e-4, 1e9), Hop(3e-4, 1.25e8), Hop(1e-3, 1.25e8)
SILENT = Hop(1, 1e4)
"""Still a number, so that a deployment which needs the link is tried, and fails with the cause."""


def hop(sender: Offer, receiver: Offer) -> Hop:
    if sender.node_id == receiver.node_id:
        return WITHIN_HOST
    there, back = sender.paths.get(receiver.node_id), receiver.paths.get(sender.node_id)
    for path in (there, back):
        if path is not None and path.host:
            return Hop(path.latency, path.bandwidth)
    if there is None and back is None:
        return UNMEASURED if sender.zone == receiver.zone else UNMEASURED_ZONES
    return SILENT


def offers(
    state: ClusterState, nodes: Iterable[Node], replaced: Collection[PlacedShard], *, jobs: bool = True
) -> list[Offer]:
    """The memory of the `replaced` counts as free, since they stop before their successors start."""
    placed = [shard for shard in state.placed_shards() if shard.id not in state.crowded]
    leaving = [shard for shard in replaced if shard.id not in state.crowded]
    planned, freed = state.planned_bytes(jobs=jobs), bytes_by_place(leaving)
    counts, disk = Counter((shard.node, shard.device) for shard in placed if shard not in leaving), Counter[str]()
    for shard in placed:
        if shard in leaving:
            disk[shard.node] += shard.paged_bytes
        if not state.report(shard).loaded:  # The host's report does not count its file yet.
            disk[shard.node] -= shard.paged_bytes
    devices = [(node, device) for node in nodes for device in node.heartbeat.devices]
    alike = defaultdict(set)
    for _, device in devices:
        alike[device.description, "bandwidth"].add(device.bandwidth / (device.share or 1))
        alike[device.description, "flops"].add(device.flops / (device.share or 1))
    found = []
    for node, device in devices:
        key, beat, share = (node.record.id, device.name), node.heartbeat, device.share or 1
        free = min(device.memory_bytes * (1 - RESERVE) - planned[key], device.available_bytes - PROCESS_BYTES)
        offer = Offer(
            node_id=node.record.id,
            node_name=node.record.name,
            device=device.name,
            free_bytes=max(int(free + freed[key]), 0),
            bandwidth=share * _settled(device.bandwidth / share, alike[device.description, "bandwidth"]),
            flops=share * _settled(device.flops / share, alike[device.description, "flops"]),
            share=share,
            burst=device.burst,
            dtypes=tuple(device.dtypes),
            zone=beat.zone,
            labels=beat.labels,
            load=beat.load,
            shards=counts[key],
            disk_bytes=max(beat.disk_free + disk[node.record.id], 0) // len(beat.devices),
            disk_bandwidth=beat.disk_bandwidth,
            paths=node.paths,
        )
        found.append(offer)
    return found


def _settled(speed: float, twins: Iterable[float]) -> float:
    """Noise only ever slows a measurement, so a device is as fast as the same hardware that measured a little more."""
    return max(each for each in twins if each <= speed * NOISE)


def cpu_room(node: Node, planned: Mapping[Place, int]) -> int | None:
    """For jobs and parameters. A worker that serves on GPUs has no budget for its CPU."""
    budgets = (int(each.memory_bytes * (1 - RESERVE)) for each in node.heartbeat.devices if each.name == "cpu")
    return next((each - planned[node.record.id, "cpu"] for each in budgets), None)
