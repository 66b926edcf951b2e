"""What the coordinator knows: records, which are stored, and observations, which the workers supply again.

What workers run is never stored. They report it, so a coordinator that takes the lead adopts their shards.
"""

import hashlib
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message

from tensorherd.coordinator.breakers import Breaker, Health
from tensorherd.coordinator.defaults import context_for
from tensorherd.coordinator.placements import Place, bytes_by_place, shards_of
from tensorherd.coordinator.workloads import Job, Server, shard_bytes
from tensorherd.errors import look_up
from tensorherd.settings import CoordinatorSettings
from tensorherd.specs import DeploymentSpec, PublicationSpec
from tensorherd.states import JobState, NodeState, ShardState
from tensorherd.training import JobSpec, ServerSpec
from tensorherd.units import Address
from tensorherd.v1.group_pb2 import GroupRecord, ValueRecord
from tensorherd.v1.job_pb2 import JobPlace, JobRecord
from tensorherd.v1.model_pb2 import Error
from tensorherd.v1.node_pb2 import Heartbeat, Path, Peer, ShardReport
from tensorherd.v1.parameters_pb2 import ServerRecord
from tensorherd.v1.state_pb2 import (
    ClusterRecord,
    DeploymentRecord,
    NodeRecord,
    PlacedShard,
    Placement,
    Revision,
    SetRecord,
    TokenRecord,
)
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
    left_at: float = math.inf
    """When its stream broke."""
    live_since: float = math.inf
    returns: deque[float] = field(default_factory=lambda: deque(maxlen=6))
    """When it last came back."""
    paths: dict[str, Path] = field(default_factory=dict)
    """To other nodes, by their ids."""
    measurements: int = 0
    """Grows when its paths or its speeds have changed."""

    @property
    def is_leaving(self) -> bool:
        return self.record.draining or self.heartbeat.stopping


@dataclass(eq=False)
class Lease:
    """A read or a write of the store that is under way."""

    writes: PublicationSpec | None = None
    version: Version | None = None
    """What is read, or what waits for its copies."""


@dataclass(frozen=True)
class Setback:
    """Why the last attempt at something changed nothing."""

    goal: str
    reason: str
    retry_at: float
    hopeless: bool = True
    """Nothing is expected to change by itself soon."""


@dataclass(eq=False)
class Deployment:
    record: DeploymentRecord
    spec: DeploymentSpec
    previous_spec: DeploymentSpec | None = None
    changed_at: float = 0
    setbacks: dict[str, Setback] = field(default_factory=dict)
    """By the id of the replica that must move, or under "" for one that is missing."""
    shunned: dict[frozenset[str], tuple[float, int]] = field(default_factory=dict)
    """Nodes that must not be in one ring, or one that must be in none: until when, and how often that has been so."""
    considered: dict[str, object] = field(default_factory=dict)
    """For each replica, what the cluster was like when a better layout was last looked for."""
    awaited: Counter[bytes] = field(default_factory=Counter)
    """Answers that have begun and wait for a replica, by their resume key. New ones are under b""."""
    used_at: float = -math.inf
    asleep: bool = False
    """It is lazy, and has been idle."""

    @property
    def key(self) -> str:
        """Of its record in storage."""
        return f"deployment/{self.spec.name}"

    @property
    def replicas_wanted(self) -> int:
        return 0 if self.asleep else self.spec.replicas

    def revision(self, placement: Placement) -> Revision:
        return self.record.wanted if self.is_current(placement) else self.record.previous

    def spec_of(self, placement: Placement) -> DeploymentSpec:
        return self.spec if self.is_current(placement) or not self.previous_spec else self.previous_spec

    def resume_key(self, revision: Revision) -> bytes:
        """Equal for revisions that can go on with each other's answers."""
        spec = self.spec if revision.generation == self.record.wanted.generation else self.previous_spec or self.spec
        described = (list(revision.profile.model.manifest), spec.dtype, context_for(spec, revision.profile))
        rounding = (spec.quantize or "") + ("" if spec.activations == "exact" else f" {spec.activations}")
        return hashlib.sha256(f"{described}{rounding}".encode()).digest()

    def is_current(self, placement: Placement) -> bool:
        return placement.generation == self.record.wanted.generation

    @property
    def lack(self) -> str:
        return next((each.reason for each in self.setbacks.values() if each.hopeless), "")


@dataclass
class Route:
    """What the router knows of a replica."""

    connected: bool = False
    problem: Error | None = None
    """Why its first stage cannot be reached."""
    verified: bool = False
    """It has given this coordinator a token."""
    step_error: Error | None = None
    """What the last health check was answered, if that was an error."""
    under_way: int = 0
    requests: int = 0
    breaker: Breaker = field(default_factory=Breaker)
    health: Health = field(default_factory=Health)


@dataclass
class ClusterState:
    settings: CoordinatorSettings
    started_at: float = 0
    cluster: ClusterRecord = field(default_factory=ClusterRecord)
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
    jobs: dict[str, Job] = field(default_factory=dict)
    servers: dict[str, Server] = field(default_factory=dict)
    groups: dict[str, GroupRecord] = field(default_factory=dict)
    values: dict[str, dict[str, ValueRecord]] = field(default_factory=dict)
    """By the group and its generation, then by the digest of the key."""
    crowded: set[str] = field(default_factory=set)
    """Shards that no longer fit the budget of their device."""
    outage_until: float = -math.inf

    def apply(self, key: str, record: Message | None, now: float) -> None:
        """Take in a record that has been stored, or deleted."""
        kind, _, name = key.partition("/")
        if isinstance(record, ClusterRecord):
            self.cluster = record
        elif isinstance(record, TokenRecord):
            self.tokens[name] = record
        elif isinstance(record, NodeRecord):
            node = self.nodes.setdefault(name, Node(record, now))
            self.node_secrets.pop(node.record.digest, None)
            node.record, self.node_secrets[record.digest] = record, name
        elif isinstance(record, DeploymentRecord):
            self._apply_deployment(name, record, now)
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
        else:
            self._apply_training(kind, name, record, now)

    def _apply_training(self, kind: str, name: str, record: Message | None, now: float) -> None:
        space, _, key = name.rpartition("/")
        if isinstance(record, JobRecord):
            if name not in self.jobs or self.jobs[name].record.id != record.id:
                self.jobs[name] = Job(record, JobSpec.from_struct(record.spec))
            self.jobs[name].record, self.jobs[name].wait, self.jobs[name].failing_since = record, "", math.inf
        elif isinstance(record, ServerRecord):
            self.servers[name] = Server(record, ServerSpec.from_struct(record.spec), now)
        elif isinstance(record, GroupRecord):
            self.groups[name] = record
        elif isinstance(record, ValueRecord):
            self.values.setdefault(space, {})[key] = record
        elif kind == "value":
            values = self.values.get(space, {})
            values.pop(key, None)
            if not values:
                self.values.pop(space, None)
        else:
            tables: dict[str, dict[str, Any]] = {"job": self.jobs, "server": self.servers, "group": self.groups}
            del tables[kind][name]

    def hear(self, node_id: str, heartbeat: Heartbeat, now: float) -> None:
        node = self.nodes[node_id]
        if not self.is_live(node_id, now):
            if node.live_since < now:
                node.returns.append(now)
            node.live_since = now
        shares, before = ([device.share for device in each.devices] for each in (heartbeat, node.heartbeat))
        if heartbeat.HasField("paths") or shares != before:
            node.measurements += 1
        node.heartbeat, node.heard_at, node.connected, node.left_at = heartbeat, now, True, math.inf
        if heartbeat.HasField("paths"):
            node.paths = dict(heartbeat.paths.to)
        if heartbeat.HasField("holdings"):
            node.holdings = heartbeat.holdings

    def disconnect(self, node_id: str, now: float) -> None:
        self.nodes[node_id].connected, self.nodes[node_id].left_at = False, now

    def excuse(self, seconds: float) -> None:
        """The coordinator was not listening for this long, so that silence is not the workers' fault."""
        for node in self.nodes.values():
            node.heard_at, node.left_at = node.heard_at + seconds, node.left_at + seconds

    def node_state(self, node_id: str, now: float) -> NodeState:
        node = self.nodes.get(node_id)
        if node is None or now - node.heard_at > self.settings.failure_timeout:
            return NodeState.FAILED
        if not node.connected:
            return NodeState.OFFLINE
        if node.is_leaving:
            return NodeState.DRAINING
        working = sum(report.busy for report in node.heartbeat.shards.values())
        return NodeState.BUSY if working >= BUSY_SHARE * max(len(node.heartbeat.devices), 1) else NodeState.AVAILABLE

    def is_live(self, node_id: str, now: float) -> bool:
        node = self.nodes.get(node_id)
        return node is not None and node.connected and now - node.heard_at <= self.settings.failure_timeout

    def live_nodes(self, now: float) -> list[Node]:
        return sorted((node for key, node in self.nodes.items() if self.is_live(key, now)), key=lambda n: n.record.name)

    def node_named(self, name: str) -> Node:
        return look_up("worker", name, {node.record.name: node for node in self.nodes.values()})

    def node_name(self, node_id: str) -> str:
        return self.nodes[node_id].record.name if node_id in self.nodes else "(removed)"

    def stage_text(self, ranks: Sequence[PlacedShard]) -> str:
        names = " and ".join(self.node_name(shard.node) for shard in ranks)
        return f"layers {ranks[0].first_layer}-{ranks[0].end_layer - 1} on {names}"

    def is_deployed(self, deployment: Deployment) -> bool:
        """Rather than undeployed, and perhaps followed by another of its name."""
        return self.deployments.get(deployment.spec.name) is deployment

    def placements(self) -> Iterator[tuple[Deployment, Placement]]:
        return ((each, placement) for each in self.deployments.values() for placement in each.record.replicas)

    def placed_shards(self) -> Iterator[PlacedShard]:
        return (shard for _, placement in self.placements() for shard in shards_of(placement))

    def job_places(self) -> Iterator[tuple[Job, JobPlace]]:
        """Those that are promised, or whose processes have not gone yet."""
        for job in self.jobs.values():
            for place in job.record.places:
                lingers = place.node in self.nodes and job.record.id in self.nodes[place.node].heartbeat.jobs
                if job.record.state == JobState.RUNNING or lingers:
                    yield job, place

    def planned_bytes(self, *, jobs: bool = True) -> Counter[Place]:
        """The one account of each device's memory. A job takes a GPU whole."""
        totals = bytes_by_place(shard for shard in self.placed_shards() if shard.id not in self.crowded)
        for server in self.servers.values():
            for each in server.record.shards:
                totals[each.node, "cpu"] += shard_bytes(server)
        for job, place in self.job_places() if jobs else ():
            totals[place.node, "cpu"] += job.spec.memory_bytes
            for device in self.nodes[place.node].heartbeat.devices if place.node in self.nodes else ():
                if device.name in place.gpus:
                    totals[place.node, device.name] += device.memory_bytes
        return totals

    def route(self, placement: Placement) -> Route:
        return self.routes.get(placement.id) or Route()

    def report(self, shard: PlacedShard) -> ShardReport:
        """The last that was heard of it."""
        node = self.nodes.get(shard.node)
        return node.heartbeat.shards.get(shard.id, _PENDING) if node else _PENDING

    def peer(self, shard: PlacedShard, caller: str = "") -> Peer:
        """At the address that the node `caller` has found fastest. One that was removed is nobody."""
        if shard.node not in self.nodes:
            return Peer()
        address = ""
        if port := self.report(shard).port:
            beat = self.nodes[shard.node].heartbeat
            fastest = self.nodes[caller].paths.get(shard.node) if caller in self.nodes else None
            address = str(Address(fastest.host if fastest and fastest.host in beat.other_hosts else beat.host, port))
        return Peer(id=shard.node, name=self.node_name(shard.node), address=address, shard=shard.id)

    def is_in_use(self, deployment: Deployment) -> bool:
        return deployment.awaited.total() > 0 or any(self.route(each).under_way for each in deployment.record.replicas)

    def is_ready(self, placement: Placement, now: float) -> bool:
        return self.route(placement).connected and all(
            self.is_live(shard.node, now) and self.report(shard).state == ShardState.READY for shard in placement.shards
        )

    def _apply_deployment(self, name: str, record: DeploymentRecord, now: float) -> None:
        old = self.deployments.get(name)
        if old is None or old.record.id != record.id:
            old = self.deployments[name] = Deployment(
                DeploymentRecord(), DeploymentSpec.from_struct(record.wanted.spec)
            )
            old.used_at = now if record.replicas else -math.inf
        if (old.record.wanted.spec, old.record.previous.spec) != (record.wanted.spec, record.previous.spec):
            old.spec, old.setbacks = DeploymentSpec.from_struct(record.wanted.spec), {}
            old.previous_spec = DeploymentSpec.from_struct(record.previous.spec) if record.previous.spec else None
        old.record, old.changed_at = record, now
