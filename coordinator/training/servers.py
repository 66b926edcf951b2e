"""Parameter servers: where their shards go, when they all start again from a snapshot, and the `Servers` service."""

import copy
import math
import secrets
import time
from collections import Counter

from google.protobuf.empty_pb2 import Empty

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.catalog import versions_of
from tensorherd.coordinator.faults import is_lost
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.planning.offers import cpu_room
from tensorherd.coordinator.state import ClusterState
from tensorherd.coordinator.workloads import Server, shard_bytes
from tensorherd.errors import AlreadyExists, DoesNotFit, NotFound, look_up
from tensorherd.states import ShardState
from tensorherd.training import ServerSpec
from tensorherd.v1.node_pb2 import ShardReport
from tensorherd.v1.parameters_pb2 import FindRequest, ServerRecord, ServerReply, ServerShard
from tensorherd.v1.state_pb2 import PlacedShard
from tensorherd.weights.names import HERD
from tensorherd.wire.certificates import holder_name, proven_key
from tensorherd.wire.server import Call, Context

RETRY_SECONDS = 5


def _report(state: ClusterState, shard: ServerShard) -> ShardReport:
    return state.report(PlacedShard(id=shard.id, node=shard.node))


def problem(state: ClusterState, server: Server, now: float) -> str:
    """Empty if it is ready."""
    for shard in server.record.shards:
        report = _report(state, shard)
        if not (
            state.is_live(shard.node, now)
            and report.state == ShardState.READY
            and report.incarnation == shard.incarnation
        ):
            return f"its shard on {state.node_name(shard.node)} is not ready. {report.error.message}".strip()
    lack = "no worker with the role parameters has room" if server.record.HasField("latest") else "it awaits `init`"
    return "" if server.record.shards else lack


def advance(state: ClusterState, server: Server, now: float) -> tuple[ServerRecord, str] | None:
    """A shard that has lost its state takes all the others back to the snapshot with it."""
    record = copy.copy(server.record)
    reports, cause = [_report(state, shard) for shard in record.shards], ""
    for shard, report in zip(record.shards, reports, strict=True):
        restarted = shard.incarnation and report.incarnation not in (0, shard.incarnation)
        crashed = report.crashes and (shard.incarnation or now - server.changed_at > RETRY_SECONDS)
        if is_lost(state, shard.node, now) or state.nodes[shard.node].is_leaving or restarted or crashed:
            cause = f"its shard on {state.node_name(shard.node)} was lost"
        elif report.state == ShardState.READY:
            shard.incarnation = report.incarnation
    if cause:
        record.ClearField("shards")
        return record, f"goes back to version {record.latest.version}, since {cause}"
    if record.HasField("latest") and not record.shards and (nodes := _place(state, server, now)):
        record.generation += 1
        record.start.CopyFrom(record.latest)
        record.shards.extend(ServerShard(id=secrets.token_hex(8), node=node) for node in nodes)
    return (record, "") if record != server.record else None


def _place(state: ClusterState, server: Server, now: float) -> list[str]:
    planned, size, chosen = state.planned_bytes(), shard_bytes(server), Counter[str]()
    rooms = {
        node.record.id: math.inf if (room := cpu_room(node, planned)) is None else room
        for node in state.live_nodes(now)
        if "parameters" in node.heartbeat.roles and node.heartbeat.devices and not node.is_leaving
    }
    for _ in range(server.spec.shards):
        if not (fitting := [key for key in rooms if rooms[key] >= size * (chosen[key] + 1)]):
            return []
        chosen[min(fitting, key=lambda key: (chosen[key], -rooms[key]))] += 1
    return list(chosen.elements())


class ServerService:
    def __init__(self, ledger: Ledger, access: Access) -> None:
        self._ledger, self._state, self._access = ledger, ledger.state, access

    async def Find(self, asked: FindRequest, context: Context) -> ServerReply:
        state, spec, call = self._state, ServerSpec.from_struct(asked.spec), Call.of(context)

        def decide() -> Changes:
            self._access.check_write(self._access.digest(call), spec.snapshots)
            old = state.servers.get(spec.name)
            if asked.HasField("id") and not (old and old.record.id == asked.id):
                raise NotFound(f"the parameter server {spec.name} has been removed")
            if old and old.spec != spec:
                differing = min(key for key in ServerSpec.model_fields if getattr(old.spec, key) != getattr(spec, key))
                raise AlreadyExists(
                    f"the parameter server {spec.name} exists, with another {differing}; remove it first"
                )
            if not old and not any("parameters" in node.heartbeat.roles for node in state.nodes.values()):
                raise DoesNotFit("no worker keeps parameters; start one with --role serve,store,parameters")
            record = copy.copy(old.record) if old else ServerRecord(id=secrets.token_hex(8), spec=spec.to_struct())
            newer = not record.HasField("latest") or asked.snapshot.version > record.latest.version
            if asked.HasField("snapshot") and newer and asked.generation == record.generation:
                versions = {each.model.revision: each for each in versions_of(state, HERD + spec.snapshots)}
                if (stored := versions.get(asked.snapshot.model.revision)) is None:
                    raise NotFound("the snapshot is not in the store")
                record.latest.model.CopyFrom(stored.model)
                record.latest.version, record.latest.size = asked.snapshot.version, stored.size
            return {} if old and record == old.record else {f"server/{spec.name}": record}

        await self._ledger.change(decide)
        server, holder = (
            look_up("parameter server", spec.name, state.servers),
            holder_name("operator", self._access.operator_id(call)),
        )
        reply = ServerReply(server=server.record, problem=problem(state, server, time.monotonic()))
        for shard in reply.server.shards:
            shard.address = state.peer(PlacedShard(id=shard.id, node=shard.node)).address
        reply.certificate = self._ledger.authority.issue(
            holder, proven_key(asked.signing_request), state.settings.certificate_ttl
        )
        return reply

    async def Dismiss(self, asked: FindRequest, _: Context) -> Empty:
        await self._ledger.change(
            lambda: {f"server/{look_up('parameter server', asked.name, self._state.servers).spec.name}": None}
        )
        return Empty()
