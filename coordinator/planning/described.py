"""Hosts that exist only in a description, as a state that the planner can read."""

import copy
import dataclasses
import itertools

from tensorherd.coordinator.planning.offers import PROCESS_BYTES, UNMEASURED, Hop
from tensorherd.coordinator.state import ClusterState, Node
from tensorherd.descriptions import ClusterDescription, HostDescription, Network
from tensorherd.errors import InvalidRequest, suggest
from tensorherd.v1.node_pb2 import Device, Heartbeat, Path
from tensorherd.v1.state_pb2 import NodeRecord

MOST_PAIRS = 2**16


def described_state(description: ClusterDescription, real: ClusterState, now: float) -> ClusterState:
    """With `extend`, a described host takes the place of a real one of its name."""
    state = ClusterState(real.settings)
    if description.extend:
        nodes = {key: dataclasses.replace(node, paths=dict(node.paths)) for key, node in real.nodes.items()}
        state = dataclasses.replace(copy.copy(real), nodes=nodes)
    ids, hosts = {node.record.name: key for key, node in state.nodes.items()}, {}
    for host in description.hosts:
        for name in host.names:
            key = ids.setdefault(name, f"described {name}")
            state.nodes[key], hosts[key] = Node(NodeRecord(id=key, name=name), now, _heartbeat(host), True), host
    if len(hosts) * len(state.nodes) > MOST_PAIRS:
        raise InvalidRequest(f"{len(hosts)} hosts are too many to add to a cluster of {len(real.nodes)}")
    usual = _over(UNMEASURED, description.network)
    for one, other in itertools.product(hosts, state.nodes):
        own = [_over(usual, hosts[key].network) for key in (one, other) if key in hosts]
        _join(state, one, other, Hop(max(each.latency for each in own), min(each.bandwidth for each in own)))
    for link in description.links:
        for one, other in itertools.product(*(_ends(state, end) for end in link.between)):
            path = state.nodes[one].paths.get(other)
            _join(state, one, other, _over(Hop(path.latency, path.bandwidth) if path and path.host else usual, link))
    return state


def _over(base: Hop, network: Network) -> Hop:
    return base._replace(**network.model_dump(include={"latency", "bandwidth"}, exclude_none=True))


def _heartbeat(host: HostDescription) -> Heartbeat:
    devices = [
        Device(
            name=each.name,
            description=f"{each.bandwidth} {each.flops}",
            memory_bytes=each.memory,
            available_bytes=each.memory + PROCESS_BYTES,
            bandwidth=each.bandwidth,
            flops=each.flops,
            dtypes=each.dtypes,
        )
        for each in host.devices
    ]
    return Heartbeat(
        roles=["serve"],
        zone=host.zone,
        labels=host.labels,
        devices=devices,
        disk_free=host.disk,
        disk_bandwidth=host.disk_bandwidth,
    )


def _ends(state: ClusterState, name: str) -> list[str]:
    """The host of that name, or else those of that zone."""
    found = [key for key, node in state.nodes.items() if node.record.name == name]
    if found := found or [key for key, node in state.nodes.items() if node.heartbeat.zone == name]:
        return found
    known = {text for node in state.nodes.values() for text in (node.record.name, node.heartbeat.zone) if text}
    raise InvalidRequest(f"a link names {name[:80]!r}, which is no host or zone; {suggest(name, known)}")


def _join(state: ClusterState, one: str, other: str, hop: Hop) -> None:
    if one != other:
        path = Path(host="described", latency=hop.latency, bandwidth=hop.bandwidth)
        state.nodes[one].paths[other] = state.nodes[other].paths[one] = path
