"""Which hosts and devices a deployment may use, and why not the others."""

from collections.abc import Collection, Iterable, Mapping

from tensorherd.coordinator.placements import shards_of
from tensorherd.coordinator.planning.offers import Offer, offers
from tensorherd.coordinator.state import ClusterState, Node
from tensorherd.specs import DeploymentSpec
from tensorherd.units import format_size
from tensorherd.v1.node_pb2 import Device
from tensorherd.v1.plan_pb2 import LeftOut
from tensorherd.v1.state_pb2 import PlacedShard

MOST_NAMED = 8


class Constraints:
    """Standby workers pass them."""

    def __init__(self, state: ClusterState, spec: DeploymentSpec, now: float) -> None:
        self._state, self._spec, self._now = state, spec, now
        self._beside: dict[str, set[str]] = {}
        self._avoided: dict[str, str] = {}
        for name, other in state.deployments.items():
            hosts = {shard.node for placement in other.record.replicas for shard in shards_of(placement)}
            if name in spec.colocate and hosts:
                self._beside[name] = hosts
            if name in spec.apart or spec.name in other.spec.apart:
                self._avoided |= dict.fromkeys(hosts, name)

    def nodes(self) -> list[Node]:
        allowed = (node for node in self._state.live_nodes(self._now) if not self._against_host(node))
        return [node for node in allowed if not all(map(self._against_device, node.heartbeat.devices))]

    def offers(self, nodes: Collection[Node], replaced: Collection[PlacedShard] = ()) -> list[Offer]:
        barred = {(n.record.id, each.name) for n in nodes for each in n.heartbeat.devices if self._against_device(each)}
        return [offer for offer in offers(self._state, nodes, replaced) if offer.place not in barred]

    def left_out(self) -> list[LeftOut]:
        found = []
        for node in sorted(self._state.nodes.values(), key=lambda node: node.record.name):
            if reason := self._against_host(node):
                found.append(LeftOut(node=node.record.name, reason=reason))
                continue
            reasons = ((device.name, self._against_device(device)) for device in node.heartbeat.devices)
            found += [LeftOut(node=node.record.name, device=name, reason=reason) for name, reason in reasons if reason]
        return found

    def _against_host(self, node: Node) -> str:
        spec, beat, key = self._spec, node.heartbeat, node.record.id
        if not self._state.is_live(key, self._now):
            return self._state.node_state(key, self._now)
        if node.is_leaving:
            return "draining"
        if "serve" not in beat.roles:
            return "without the role serve"
        if not beat.devices:
            return "still measuring its devices"
        if reason := unchosen(node, spec.nodes, spec.zones, spec.labels):
            return reason
        if key in self._avoided:
            return f"runs {self._avoided[key]}, which is kept apart"
        return next((f"does not run {name}" for name, hosts in self._beside.items() if key not in hosts), "")

    def _against_device(self, device: Device) -> str:
        spec, kind = self._spec, device.name.partition(":")[0]
        if spec.require_device and kind not in spec.require_device:
            return f"not a {' or '.join(spec.require_device)} device"
        if spec.transport == "nccl" and kind != "cuda":
            return "not a cuda device, which nccl needs"
        if spec.dtype != "auto" and device.dtypes and spec.dtype not in device.dtypes:
            return f"does not compute in {spec.dtype}"
        if device.memory_bytes < (spec.min_memory or 0):
            return f"has {format_size(device.memory_bytes)}, less than --min-memory"
        return ""


def unchosen(node: Node, names: Collection[str], zones: Collection[str], labels: Mapping[str, str]) -> str:
    """Why a deployment or a job that asks for these may not use it, if it may not."""
    if names and node.record.name not in names:
        return "not among its --node"
    if zones and node.heartbeat.zone not in zones:
        return f"not in the zone {' or '.join(zones)}"
    lacking = (f"{name}={value}" for name, value in labels.items() if node.heartbeat.labels.get(name) != value)
    return next((f"without the label {each}" for each in lacking), "")


def with_left_out(message: str, left_out: Iterable[LeftOut]) -> str:
    named = [f"{_place_text(each)} ({each.reason})" for each in left_out]
    more = f", and {len(named) - MOST_NAMED} more" if len(named) > MOST_NAMED else ""
    return f"{message.rstrip('.')}. Left out: {', '.join(named[:MOST_NAMED])}{more}." if named else message


def _place_text(left_out: LeftOut) -> str:
    return left_out.node if left_out.device in ("", "cpu") else f"{left_out.node}/{left_out.device}"
