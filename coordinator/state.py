"""What the coordinator knows: records, which are stored, and observations, which the workers supply again."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from google.protobuf.message import Message

from tensorherd.errors import look_up
from tensorherd.specs import DEFAULT_CONTEXT, DeploymentSpec, PublicationSpec
from tensorherd.states import NodeState, ShardState
from tensorherd.units import Address
from tensorherd.v1.model_pb2 import Error, ModelProfile
from tensorherd.v1.node_pb2 import Heartbeat, Peer, ShardReport
from tensorherd.v1.state_pb2 import DeploymentRecord, NodeRecord, PlacedShard, Placement, SetRecord, TokenRecord
from tensorherd.v1.store_pb2 import Holdings, Version

BUSY_SHARE = 0.9
_PENDING = ShardReport(state=ShardState.PENDING)


@dataclass
class Node:
    record: NodeRecord
    heard_at: float
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    connected: bool = False
    holdings: Holdings = field(default_factory=Holdings)


@dataclass(eq=False)
class Lease:
    """A read or a write of the store that is under way."""

    writes: PublicationSpec | None = None
    version: Version | None = None
    """What is read, or what waits for its copies."""


@dataclass(eq=False)
class Deployment:
    record: DeploymentRecord
    spec: DeploymentSpec
    lack: str = ""
    """Why the last attempt to place a lost replica failed."""
    plan_after: float = 0


@dataclass(frozen=True)
class Route:
    """The router's stream to a replica's first stage."""

    connected: bool = False
    problem: Error | None = None


def shard_id(placement: Placement, stage: int) -> str:
    return f"{placement.id}/{stage}"


def context_for(spec: DeploymentSpec, profile: ModelProfile) -> int:
    return spec.max_context or min(DEFAULT_CONTEXT, profile.max_context, spec.kv_tokens or DEFAULT_CONTEXT)


@dataclass
class ClusterState:
    failure_timeout: float
    tokens: dict[str, TokenRecord] = field(default_factory=dict)
    """By the digest of the secret."""
    nodes: dict[str, Node] = field(default_factory=dict)
    """By id."""
    node_secrets: dict[str, str] = field(default_factory=dict)
    """Node ids by the digest of the secret."""
    deployments: dict[str, Deployment] = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)
    """By the id of the placement."""
    sets: dict[str, SetRecord] = field(default_factory=dict)
    versions: dict[str, Version] = field(default_factory=dict)
    leases: dict[str, Lease] = field(default_factory=dict)

    def apply(self, key: str, record: Message | None, now: float) -> None:
        """Take in a record that has been stored, or deleted."""
        kind, _, name = key.partition("/")
        if isinstance(record, TokenRecord):
            self.tokens[name] = record
        elif isinstance(record, NodeRecord):
            node = self.nodes.setdefault(name, Node(record, now))
            self.node_secrets.pop(node.record.digest, None)
            node.record, self.node_secrets[record.digest] = record, name
        elif isinstance(record, DeploymentRecord):
            deployment = self.deployments.get(name)
            if deployment is None or deployment.record.spec != record.spec or deployment.record.HasField("failure"):
                self.deployments[name] = Deployment(record, DeploymentSpec.from_struct(record.spec))
            else:
                deployment.record = record
        elif isinstance(record, SetRecord):
            self.sets[name] = record
        elif isinstance(record, Version):
            self.versions[name] = record
        elif kind == "version":
            del self.versions[name]
        elif kind == "token":
            del self.tokens[name]
        elif kind == "node":
            del self.node_secrets[self.nodes.pop(name).record.digest]
        elif kind == "deployment":
            del self.deployments[name]

    def hear(self, node_id: str, heartbeat: Heartbeat, now: float) -> None:
        node = self.nodes[node_id]
        node.heartbeat, node.heard_at, node.connected = heartbeat, now, True
        if heartbeat.HasField("holdings"):
            node.holdings = heartbeat.holdings

    def excuse(self, seconds: float) -> None:
        """The coordinator was not listening for this long, so that silence is not the workers' fault."""
        for node in self.nodes.values():
            node.heard_at += seconds

    def node_state(self, node_id: str, now: float) -> NodeState:
        node = self.nodes.get(node_id)
        if node is None or now - node.heard_at > self.failure_timeout:
            return NodeState.FAILED
        if not node.connected:
            return NodeState.OFFLINE
        working = sum(report.busy for report in node.heartbeat.shards.values())
        return NodeState.BUSY if working >= BUSY_SHARE * max(len(node.heartbeat.devices), 1) else NodeState.AVAILABLE

    def is_live(self, node_id: str, now: float) -> bool:
        return self.node_state(node_id, now) in (NodeState.AVAILABLE, NodeState.BUSY)

    def live_nodes(self, now: float) -> list[Node]:
        return sorted((node for key, node in self.nodes.items() if self.is_live(key, now)), key=lambda n: n.record.name)

    def node_named(self, name: str) -> Node:
        return look_up("worker", name, {node.record.name: node for node in self.nodes.values()})

    def node_name(self, node_id: str) -> str:
        return self.nodes[node_id].record.name if node_id in self.nodes else "(removed)"

    def placements(self) -> Iterator[tuple[Deployment, Placement]]:
        return ((each, placement) for each in self.deployments.values() for placement in each.record.replicas)

    def placed_shards(self) -> Iterator[PlacedShard]:
        return (shard for _, placement in self.placements() for shard in placement.shards)

    def report(self, placement: Placement, stage: int) -> ShardReport:
        """The last that was heard of a shard."""
        node = self.nodes.get(placement.shards[stage].node)
        return node.heartbeat.shards.get(shard_id(placement, stage), _PENDING) if node else _PENDING

    def peer(self, placement: Placement, stage: int) -> Peer:
        node_id, port = placement.shards[stage].node, self.report(placement, stage).port
        address = str(Address(self.nodes[node_id].heartbeat.host, port)) if port else ""
        return Peer(id=node_id, name=self.node_name(node_id), address=address)

    def is_ready(self, placement: Placement, now: float) -> bool:
        return self.routes.get(placement.id, Route()).connected and all(
            self.is_live(shard.node, now) and self.report(placement, stage).state == ShardState.READY
            for stage, shard in enumerate(placement.shards)
        )

    def loss(self, placement: Placement, now: float) -> str:
        """Why a replica cannot stay where it is, if it cannot."""
        for shard in placement.shards:
            if shard.node not in self.nodes:
                return "one of its workers was removed"
            name, devices = self.node_name(shard.node), self.nodes[shard.node].heartbeat.devices
            if self.node_state(shard.node, now) == NodeState.FAILED:
                return f"the worker {name} has failed"
            budget = sum(device.memory_bytes for device in devices if device.name == shard.device)
            here = itertools.takewhile(lambda other, shard=shard: other != shard, self.placed_shards())  # type: ignore[misc]
            earlier = sum(each.memory_bytes for each in here if (each.node, each.device) == (shard.node, shard.device))
            if devices and earlier + shard.memory_bytes > budget:
                return f"the worker {name} no longer has room for it on {shard.device}"
        return ""

    def problem(self, placement: Placement, now: float) -> Error | None:
        """What is wrong with a replica, beyond its not being ready yet."""
        if loss := self.loss(placement, now):
            return Error(kind="Unavailable", message=loss)
        for stage, shard in enumerate(placement.shards):
            if (report := self.report(placement, stage)).state == ShardState.FAILED:
                where = f"layers {shard.first_layer}-{shard.end_layer - 1} on {self.node_name(shard.node)}"
                return Error(kind=report.error.kind, message=f"{where}: {report.error.message}")
        return self.routes.get(placement.id, Route()).problem
