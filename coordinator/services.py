"""The `Cluster` and `Inference` services."""

import contextlib
import copy
import time
from collections.abc import AsyncGenerator, AsyncIterator

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError

from tensorherd.coordinator.access import GRANTS, Access, may_call
from tensorherd.coordinator.catalog import Census
from tensorherd.coordinator.deployments import PROGRESS_SECONDS, Deployments
from tensorherd.coordinator.doctor import Doctor
from tensorherd.coordinator.gate import Gate, Visit
from tensorherd.coordinator.leader import Leader
from tensorherd.coordinator.ledger import Changes
from tensorherd.coordinator.placements import shards_of
from tensorherd.coordinator.state import Node
from tensorherd.errors import DoesNotFit, InUse, InvalidRequest
from tensorherd.specs import MAX_INPUT_BYTES, DeploymentSpec, TokenSpec, values_of
from tensorherd.tasks import wait_for_event
from tensorherd.units import format_size
from tensorherd.v1.cluster_pb2 import (
    ClusterStatus,
    CreatedToken,
    CreateTokenRequest,
    DeploymentStatus,
    DeployRequest,
    Event,
    EventsRequest,
    Named,
    Record,
    TokenInfo,
    TokenList,
)
from tensorherd.v1.diagnosis_pb2 import Diagnosis, Failures
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece, Slice
from tensorherd.v1.plan_pb2 import PlanReply, PlanRequest
from tensorherd.weights.names import describe
from tensorherd.wire.channels import MAX_MESSAGE_BYTES
from tensorherd.wire.outline import parse_large
from tensorherd.wire.server import Call, Context


class InferenceService:
    def __init__(self, gate: Gate, access: Access) -> None:
        self._gate, self._access = gate, access

    async def Generate(self, request: GenerateRequest, context: Context) -> AsyncGenerator[Piece, None]:
        visit = Visit(self._access.digest(Call.of(context)), "grpc", context.peer().rpartition(":")[0])
        with contextlib.ExitStack() as admitted:
            admitted.enter_context(self._gate.admit(visit, request.deployment))
            async with contextlib.aclosing(self._gate.generate(visit, request)) as pieces:
                async for piece in pieces:
                    if piece.finish_reason:  # Its caller may hang up, or call again, as soon as it has this.
                        admitted.close()
                    yield piece

    async def GenerateLarge(self, slices: AsyncIterator[Slice], context: Context) -> AsyncIterator[Piece]:
        data = bytearray()
        async for each in slices:
            data += each.data
            if len(data) > MAX_INPUT_BYTES + MAX_MESSAGE_BYTES:
                raise InvalidRequest(f"a request holds at most {format_size(MAX_INPUT_BYTES)}")
        try:
            request = parse_large(GenerateRequest, bytes(data), MAX_MESSAGE_BYTES)
        except DecodeError:
            raise InvalidRequest("the slices do not make up a request") from None
        del data
        async with contextlib.aclosing(self.Generate(request, context)) as pieces:
            async for piece in pieces:
                yield piece


class ClusterService:
    def __init__(self, leader: Leader, deployments: Deployments, doctor: Doctor, http_url: str) -> None:
        self._ledger, self._state, self._access = leader.ledger, leader.ledger.state, leader.access
        self._leader, self._events, self._deployments, self._http_url = leader, leader.events, deployments, http_url
        self._doctor = doctor

    async def Identify(self, _: Empty, context: Context) -> TokenInfo:
        return self._access.caller(Call.of(context))

    async def Status(self, _: Empty, context: Context) -> ClusterStatus:
        status, caller = self._leader.metrics.status(), self._access.caller(Call.of(context))
        status.leader, status.http_url = str(self._access.addresses[0]), self._http_url
        if "monitor" in GRANTS[caller.scope]:
            return status
        return ClusterStatus(
            http_url=self._http_url,
            deployments=[
                DeploymentStatus(name=each.name, state=each.state, model=each.model, max_context=each.max_context)
                for each in status.deployments
                if may_call(caller, each.name)
            ],
        )

    async def Plan(self, request: PlanRequest, _: Context) -> PlanReply:
        return await self._deployments.plan(request)

    def Deploy(self, request: DeployRequest, _: Context) -> AsyncIterator[DeploymentStatus]:
        return self._deployments.deploy(DeploymentSpec.from_struct(request.spec))

    def Update(self, request: DeployRequest, _: Context) -> AsyncIterator[DeploymentStatus]:
        return self._deployments.update(values_of(request.spec))

    async def Undeploy(self, request: Named, _: Context) -> Empty:
        await self._deployments.undeploy(request.name)
        return Empty()

    def Events(self, request: EventsRequest, _: Context) -> AsyncIterator[Event]:
        return self._events.since(request.after, follow=request.follow)

    async def Diagnose(self, _: Empty, __: Context) -> Diagnosis:
        return await self._doctor.diagnose()

    async def ListFailures(self, _: Empty, __: Context) -> Failures:
        return await self._doctor.failures()

    async def CreateToken(self, request: CreateTokenRequest, _: Context) -> CreatedToken:
        given = {field.name.removesuffix("_seconds"): value for field, value in request.ListFields()}
        token = await self._access.create(TokenSpec.parse(given | {"models": list(request.models)}))
        return CreatedToken(token=token.encode())

    async def ListTokens(self, _: Empty, __: Context) -> TokenList:
        await self._leader.gate.save()
        return TokenList(tokens=sorted((each.info for each in self._state.tokens.values()), key=lambda info: info.name))

    async def RevokeToken(self, request: Named, _: Context) -> Empty:
        await self._access.revoke(request.name)
        return Empty()

    async def RemoveNode(self, request: Named, _: Context) -> Empty:
        await self._ledger.change(lambda: {f"node/{self._state.node_named(request.name).record.id}": None})
        self._events.add(request.name, "is removed from the cluster")
        return Empty()

    async def DrainNode(self, request: Named, _: Context) -> Empty:
        await self._set_draining(request.name, True)
        while self._is_needed(node := self._state.node_named(request.name)):
            if not node.record.draining:
                raise InUse(f"{request.name} was resumed before it was drained")
            await wait_for_event(self._ledger.next_change, PROGRESS_SECONDS)
        return Empty()

    async def ResumeNode(self, request: Named, _: Context) -> Empty:
        await self._set_draining(request.name, False)
        return Empty()

    async def Backup(self, _: Empty, __: Context) -> AsyncIterator[Record]:
        for key, value in (await self._ledger.records()).items():
            yield Record(key=key, value=value)

    async def Collect(self, _: Empty, __: Context) -> Empty:
        def release() -> Changes:
            cluster = copy.copy(self._state.cluster)
            cluster.hold = False
            return {"cluster": cluster} if self._state.cluster.hold else {}

        await self._ledger.change(release)
        return Empty()

    async def _set_draining(self, name: str, draining: bool) -> None:
        def decide() -> Changes:
            record = copy.copy(self._state.node_named(name).record)
            record.draining = draining
            return {f"node/{record.id}": record}

        await self._ledger.change(decide)

    def _is_needed(self, node: Node) -> bool:
        """Raises if what it holds has nowhere to go. It stays draining, and that moves when there is room."""
        state, now, key, needed = self._state, time.monotonic(), node.record.id, False
        stuck = f"{node.record.name} takes no new work, but"
        for deployment, placement in state.placements():
            if any(shard.node == key for shard in shards_of(placement)):
                needed = True
                if (setback := deployment.setbacks.get(placement.id)) and setback.hopeless:
                    raise DoesNotFit(f"{stuck} {deployment.spec.name} cannot move off it: {setback.reason}")
        census = Census(state, now)
        for version in state.versions.values() if state.is_live(key, now) else ():
            if version.copies and [each.id for each in census.keepers] == [key]:
                raise DoesNotFit(f"{stuck} no other worker can store {describe(version.model)}")
            if version.copies and "store" in node.heartbeat.roles and not (standing := census.standing(version)).held:
                needed = True
                if standing.problem and not standing.attainable:
                    raise DoesNotFit(f"{stuck} {describe(version.model)} is not safe yet: {standing.problem.message}")
        return needed or (state.is_live(key, now) and bool(node.heartbeat.shards))
